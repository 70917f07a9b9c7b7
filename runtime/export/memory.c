// Blocks that only grow, for arenas, scratch, outputs and state. Large ones are on huge pages.
#define _GNU_SOURCE
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "model.h"

enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20, MAPPED_FROM = HUGE_PAGE / 2 };

static int64_t aligned(struct context *c, int64_t size, int64_t alignment) {
  return add(c, size, alignment - 1) / alignment * alignment;
}

// For the whole ones in the range. It is refused, harmlessly, if they are turned off.
void advise_huge_pages(const char *data, int64_t size) {
  int64_t before = (int64_t)(-(uintptr_t)data % HUGE_PAGE);
  if (size - before >= HUGE_PAGE)
    madvise((char *)data + before, (size_t)(size - before) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
}

static char *map_huge_pages(int64_t size) {
  char *mapping = mmap(NULL, (size_t)size + HUGE_PAGE, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED)
    return NULL;
  size_t before = -(uintptr_t)mapping % HUGE_PAGE;
  if (before)
    munmap(mapping, before);
  munmap(mapping + before + size, HUGE_PAGE - before);
  advise_huge_pages(mapping + before, size);
  return mapping + before;
}

static struct block allocate(struct context *c, int64_t wanted) {
  int64_t size = aligned(c, maximum(wanted, 1), ALIGNMENT);
  size = size < MAPPED_FROM ? size : aligned(c, size, HUGE_PAGE);
  char *data = size < MAPPED_FROM ? aligned_alloc(ALIGNMENT, (size_t)size) : map_huge_pages(size);
  if (!data)
    fail(c, "out of memory: cannot allocate %" PRId64 " bytes; try smaller inputs", wanted);
  return (struct block){data, size};
}

void release(struct block *blocks, int64_t count) {
  for (struct block *block = blocks; block < blocks + count; block++) {
    if (block->size < MAPPED_FROM)
      free(block->data);
    else
      munmap(block->data, (size_t)block->size);
    *block = (struct block){NULL, 0};
  }
}

// With headroom, so that steadily growing shapes seldom reallocate.
void reserve(struct context *c, struct block *block, int64_t size) {
  if (block->data && size <= block->size)
    return;
  struct block larger = allocate(c, block->data ? add(c, size, size / 4) : size);
  release(block, 1);
  *block = larger;
}

void enlarge(struct context *c, struct block *block, int64_t size) {
  if (block->data && size <= block->size)
    return;
  struct block larger = allocate(c, size);
  if (block->data)
    memcpy(larger.data, block->data, (size_t)block->size);
  release(block, 1);
  *block = larger;
}

// The registers hold the slots' sizes, and get their addresses.
void place_slots(struct context *c, int64_t stage, int64_t first_register, int64_t count) {
  int64_t *slots = c->registers + first_register, total = 0;
  for (int64_t i = 0; i < count; i++) {
    int64_t size = aligned(c, slots[i], ALIGNMENT);
    slots[i] = total;
    total = add(c, total, size);
  }
  reserve(c, &c->arenas[stage], total);
  for (int64_t i = 0; i < count; i++)
    slots[i] += (int64_t)c->arenas[stage].data;
}

void place_scratch(struct context *c, int64_t size) {
  int64_t stride = maximum(aligned(c, size, 2 * ALIGNMENT), c->frame.scratch_stride);
  reserve(c, &c->scratch, multiply(c, stride, c->frame.threads));
  c->frame.scratch = c->scratch.data;
  c->frame.scratch_stride = stride;
}

void place_output(struct context *c, int64_t output) {
  const struct spec *spec = &c->program->outputs[output];
  rabbet_tensor *tensor = &c->outputs[output];
  tensor->dtype = spec->dtype, tensor->rank = spec->rank;
  reserve(c, &c->results[output], bytes_of(c, tensor, spec->item_size));
  tensor->data = c->results[output].data;
  c->registers[spec->position] = (int64_t)tensor->data;
}
