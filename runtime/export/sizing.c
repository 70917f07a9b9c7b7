// Checks a call's shapes, and says what is wrong with them. The words are the Python runtime's.
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "model.h"

// As in extent/algebra.py and program.py.
static const int64_t LARGEST = INT64_C(1) << 47;
static const int64_t MARKED_INDEX = INT64_C(3) << 61, MARKED_REACH = INT64_C(1) << 60;

void fail(struct context *c, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(c->error, sizeof c->error, format, arguments);
  va_end(arguments);
  longjmp(c->escape, 1);
}

void fail_for_size(struct context *c) {
  fail(c, "out of memory: a size does not fit in 64 bits; try smaller inputs");
}

void fail_for_index(struct context *c, int64_t index, int64_t bound, const char *source,
                    const char *origin) {
  bool is_marked = index > MARKED_INDEX - MARKED_REACH && index < MARKED_INDEX + MARKED_REACH;
  char expected[64] = "none";
  if (bound)
    snprintf(expected, sizeof expected, "%" PRId64 " to %" PRId64, is_marked ? 0 : -bound, bound - 1);
  fail(c, "an index %s is out of range for an axis of %" PRId64 ": expected %s, given %" PRId64 "%s",
       source, bound, expected, is_marked ? index - MARKED_INDEX : index, origin);
}

void check_input(struct context *c, int64_t sized) {
  const struct spec *spec = &c->program->sized[sized];
  const rabbet_tensor *given = &c->sized[sized];
  if (given->dtype != spec->dtype)
    fail(c, "input %s: expected the dtype %d (%s), given %d", spec->name, spec->dtype,
         spec->dtype_name, given->dtype);
  if (given->rank != spec->rank)
    fail(c, "input %s: expected shape %s: the rank is %d, but must be %d", spec->name, spec->shape,
         given->rank, spec->rank);
  for (int axis = 0; axis < given->rank; axis++)
    if (given->shape[axis] < 0 || given->shape[axis] > LARGEST)
      fail(c, "input %s: axis %d is %" PRId64 ", but must be from 0 to 2^47", spec->name, axis,
           given->shape[axis]);
}

void fail_for_extent(struct context *c, int64_t sized, int axis, const char *format, ...) {
  char reason[sizeof c->error];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  const struct spec *spec = &c->program->sized[sized];
  fail(c, "%s %s: expected shape %s: axis %d is %" PRId64 ", %s",
       sized < c->program->group_count ? "state" : "input", spec->name, spec->shape, axis,
       c->sized[sized].shape[axis], reason);
}

// Sets `symbol` to the least value at which `extent`, which is monotonic in it, reaches `given`.
void solve(struct context *c, int64_t symbol, int64_t extent(struct context *), int64_t given) {
  int64_t *value = &c->symbols[symbol], below = -1;
  *value = 0;
  bool rises = extent(c) < given;
  while (*value < LARGEST && (rises ? extent(c) < given : extent(c) > given))
    below = *value, *value = 2 * *value + 1;
  if (*value >= LARGEST)
    *value = 0, below = -1; // There is none, as the caller's check will find.
  for (int64_t above = *value; above - below > 1; *value = above) {
    *value = below + (above - below) / 2;
    *((rises ? extent(c) < given : extent(c) > given) ? &below : &above) = *value;
  }
}

int64_t bytes_of(struct context *c, const rabbet_tensor *tensor, int64_t item_size) {
  for (int axis = 0; axis < tensor->rank; axis++)
    item_size = multiply(c, item_size, tensor->shape[axis]);
  return item_size;
}
