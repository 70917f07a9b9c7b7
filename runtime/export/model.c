// A context's life, and one call from its inputs to its outputs.
#include "model.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cores.h"
#include "pool.h"

enum { MOST_THREADS = 1024 };

static _Atomic(const char *) creation_error = "there is no context";

static struct context *refuse(const char *reason) {
  atomic_store(&creation_error, reason);
  return NULL;
}

static bool is_supported(const struct program *program) {
  for (const char *const *feature = program->features; *feature; feature++)
    if (!has_feature(*feature))
      return false;
  return true;
}

static void *zeros(int64_t count, size_t size, bool *is_whole) {
  void *memory = calloc((size_t)count + 1, size);
  *is_whole &= memory != NULL;
  return memory;
}

static bool allocate_tables(struct context *c) {
  const struct program *p = c->program;
  bool is_whole = true;
  c->registers = zeros(p->register_count, sizeof(int64_t), &is_whole);
  c->symbols = zeros(p->symbol_count, sizeof(int64_t), &is_whole);
  c->frame.arguments = zeros(p->most_arguments, sizeof(int64_t), &is_whole);
  c->sized = zeros(p->group_count + p->input_count + 1, sizeof(rabbet_tensor), &is_whole);
  c->outputs = zeros(p->output_count, sizeof(rabbet_tensor), &is_whole);
  c->arenas = zeros(p->stage_count, sizeof(struct block), &is_whole);
  c->copies = zeros(p->input_count, sizeof(struct block), &is_whole);
  c->results = zeros(p->output_count, sizeof(struct block), &is_whole);
  c->states = zeros(p->group_count, sizeof(struct state), &is_whole);
  for (int64_t g = 0; c->states && g < p->group_count; g++) {
    c->states[g].current = zeros(p->groups[g].count, sizeof(struct block), &is_whole);
    c->states[g].spare = zeros(p->groups[g].count, sizeof(struct block), &is_whole);
  }
  return is_whole;
}

struct context *model_create(const struct library *library, int threads) {
  const struct program *const *programs = library->programs;
  if (threads < 0 || threads > MOST_THREADS)
    return refuse("threads must be from 1 to 1024, or 0 for as many as the process may use");
  while (*programs && !is_supported(*programs))
    programs++;
  if (!*programs)
    return refuse("the library needs instructions that this CPU lacks; export it with another --arch");
  struct context *c = calloc(1, sizeof *c);
  if (!c)
    return refuse("out of memory");
  const struct program *p = c->program = *programs;
  advise_huge_pages(library->weights, library->weight_bytes);
  pool_add_user();
  if (!allocate_tables(c)) {
    model_destroy(c);
    return refuse("out of memory");
  }
  memcpy(c->registers, p->registers, (size_t)p->register_count * sizeof(int64_t));
  int64_t cores = available_cores();
  c->frame.plan = p->words;
  c->frame.registers = c->registers;
  c->frame.threads = threads ? threads : cores;
  c->frame.pool_limit = maximum(1, cores / c->frame.threads);
  return c;
}

static void free_blocks(struct block *blocks, int64_t count) {
  if (blocks)
    release(blocks, count);
  free(blocks);
}

void model_destroy(struct context *c) {
  if (!c)
    return;
  const struct program *p = c->program;
  for (int64_t g = 0; c->states && g < p->group_count; g++) {
    free_blocks(c->states[g].current, p->groups[g].count);
    free_blocks(c->states[g].spare, p->groups[g].count);
  }
  free_blocks(c->arenas, p->stage_count);
  free_blocks(c->copies, p->input_count);
  free_blocks(c->results, p->output_count);
  release(&c->scratch, 1);
  void *tables[] = {c->registers, c->symbols, c->frame.arguments, c->sized, c->outputs, c->states, c};
  for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
    free(tables[i]);
  pool_remove_user();
}

void model_reset(struct context *c) {
  if (!c)
    return;
  for (int64_t g = 0; g < c->program->group_count; g++)
    c->states[g].is_held = false;
  c->is_spare_kept = false;
  c->calls = 0;
}

void model_seed(struct context *c, int64_t seed) {
  if (c)
    c->is_seeded = true, c->seed = seed, c->calls = 0;
}

const char *model_error(const struct context *c) {
  return c ? c->error : atomic_load(&creation_error);
}

static bool is_in_a_result(const struct context *c, const void *data) {
  for (int64_t i = 0; i < c->program->output_count; i++)
    if ((uintptr_t)data - (uintptr_t)c->results[i].data < (uintptr_t)c->results[i].size)
      return true;
  return false;
}

static void take_input(struct context *c, int64_t input, const rabbet_tensor *given) {
  int64_t sized = c->program->group_count + input;
  const struct spec *spec = &c->program->sized[sized];
  c->sized[sized] = *given;
  check_input(c, sized);
  int64_t size = bytes_of(c, given, spec->item_size);
  if (size && !given->data)
    fail(c, "input %s: its data is NULL", spec->name);
}

// Kernels need aligned elements, bools of 0 and 1, and inputs that this call will not overwrite.
static void place_input(struct context *c, int64_t input) {
  const struct spec *spec = &c->program->sized[c->program->group_count + input];
  rabbet_tensor *tensor = &c->sized[c->program->group_count + input];
  int64_t size = bytes_of(c, tensor, spec->item_size);
  bool is_bool = spec->dtype == RABBET_BOOL, is_aligned = (uintptr_t)tensor->data % spec->item_size == 0;
  if (!size || is_bool || !is_aligned || is_in_a_result(c, tensor->data)) {
    struct block *copy = &c->copies[input];
    reserve(c, copy, size);
    if (size)
      memcpy(copy->data, tensor->data, (size_t)size);
    for (int64_t i = 0; is_bool && i < size; i++)
      copy->data[i] = copy->data[i] != 0;
    tensor->data = copy->data;
  }
  c->registers[spec->position] = (int64_t)tensor->data;
}

void place_inputs(struct context *c) {
  for (int64_t i = 0; i < c->program->input_count; i++)
    place_input(c, i);
}

static void call(struct context *c, const rabbet_tensor *inputs, rabbet_tensor *outputs) {
  const struct program *p = c->program;
  if ((!inputs && p->input_count) || (!outputs && p->output_count))
    fail(c, "%s is NULL", !inputs && p->input_count ? "inputs" : "outputs");
  for (int64_t i = 0; i < p->input_count; i++)
    take_input(c, i, &inputs[i]);
  if (p->is_random)
    draw_keys(c);
  p->begin(c);
  for (int64_t position = 0; (position = rabbet_run(&c->frame, position)) != p->end;)
    position = p->serve(c, position);
  commit_states(c);
  c->calls++;
  for (int64_t i = 0; i < p->output_count; i++)
    outputs[i] = c->outputs[i];
}

int model_run(struct context *c, const rabbet_tensor *inputs, rabbet_tensor *outputs) {
  if (!c)
    return 1;
  c->error[0] = 0;
  if (setjmp(c->escape))
    return 1;
  call(c, inputs, outputs);
  return 0;
}
