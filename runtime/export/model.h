// What an exported library has in place of the Python runtime.
//
// `rabbet export` writes a `struct program` for each class of CPU: the words of its plan, and
// functions that compute its extents. Those call the rest of what is declared here. Whatever fails
// calls `fail`, which leaves the call at once, so the context owns all memory at all times.
#ifndef RABBET_MODEL_H
#define RABBET_MODEL_H

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>

#include "plan.h"
#include "tensor.h"

struct context;

// An input or an output of the program. Its address is in the register `position`.
struct spec {
  const char *name, *dtype_name, *shape; // for messages
  int32_t dtype, rank;
  int64_t item_size, position;
};

// States of one type, as in state_layout.py. Each list has `count` registers, or is NULL.
struct group {
  int64_t count, stored_item_size;
  const int64_t *currents, *buffers, *outputs;
  const int64_t *symbols; // for each axis, the symbol that it is, or -1
  bool is_hidden;
};

struct program {
  const char *const *features; // of the CPU, ending with NULL
  const int64_t *words, *registers;
  int64_t end, register_count, most_arguments, symbol_count, stage_count;

  // `sized` has a state of each group, then the caller's inputs, then any random keys.
  const struct group *groups;
  const struct spec *sized, *outputs;
  int64_t group_count, input_count, output_count;
  bool is_random;

  // Solves the inputs' shapes for the symbols, checks them, and places the first stage.
  void (*begin)(struct context *);
  // Serves the instruction at which the interpreter returned. Gives the position to go on from.
  int64_t (*serve)(struct context *, int64_t position);
};

struct library {
  const struct program *const *programs; // the best first, ending with NULL
  const char *weights;
  int64_t weight_bytes;
};

struct block {
  char *data;
  int64_t size;
};

// A call appends to a group's current blocks or writes its spare ones, so a failure loses nothing.
struct state {
  struct block *current, *spare;
  rabbet_tensor held, after; // only their shapes
  bool is_held;
  int64_t held_capacity, capacity; // the bytes that each buffer has, and needs in this call
};

struct context {
  const struct program *program;
  struct frame frame;
  int64_t *registers, *symbols;
  rabbet_tensor *sized, *outputs;
  struct block *arenas, *copies, *results, scratch;
  struct state *states;
  bool is_spare_kept; // whether the spare blocks hold the state as it was one call earlier
  bool is_seeded;
  int64_t seed;
  uint64_t calls, keys[2];
  jmp_buf escape;
  char error[1024];
};

// model.c: the library's own functions.

struct context *model_create(const struct library *, int threads);
int model_run(struct context *, const rabbet_tensor *inputs, rabbet_tensor *outputs);
const char *model_error(const struct context *);
void model_reset(struct context *);
void model_seed(struct context *, int64_t seed);
void model_destroy(struct context *);
void place_inputs(struct context *); // once their shapes are known to be right

// sizing.c

__attribute__((format(printf, 2, 3))) _Noreturn void fail(struct context *, const char *, ...);
_Noreturn void fail_for_size(struct context *);
_Noreturn void fail_for_index(struct context *, int64_t index, int64_t bound, const char *source,
                              const char *origin);
void check_input(struct context *, int64_t sized);
__attribute__((format(printf, 4, 5))) _Noreturn void
fail_for_extent(struct context *, int64_t sized, int axis, const char *reason, ...);
void solve(struct context *, int64_t symbol, int64_t extent(struct context *), int64_t given);
int64_t bytes_of(struct context *, const rabbet_tensor *, int64_t item_size);

// memory.c

void advise_huge_pages(const char *data, int64_t size);
void reserve(struct context *, struct block *, int64_t size); // keeps nothing if it grows
void enlarge(struct context *, struct block *, int64_t size); // keeps all
void release(struct block *blocks, int64_t count);
void place_slots(struct context *, int64_t stage, int64_t first_register, int64_t count);
void place_scratch(struct context *, int64_t size);
void place_output(struct context *, int64_t output); // once its shape is set

// state.c, in the order of a call

bool take_held(struct context *, int64_t group);
int64_t grown_rows(struct context *, int64_t group, int64_t width);
void fixed_rows(struct context *, int64_t group, int64_t rows, int64_t width);
void place_states(struct context *);
void place_next_state(struct context *, int64_t group);
void commit_states(struct context *);

// features.c and keys.c

bool has_feature(const char *name);
void draw_keys(struct context *);

// The arithmetic of extents.

static inline int64_t add(struct context *context, int64_t a, int64_t b) {
  if (__builtin_add_overflow(a, b, &a) || a == INT64_MIN)
    fail_for_size(context);
  return a;
}

static inline int64_t multiply(struct context *context, int64_t a, int64_t b) {
  if (__builtin_mul_overflow(a, b, &a) || a == INT64_MIN)
    fail_for_size(context);
  return a;
}

static inline int64_t floor_divide(int64_t a, int64_t b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }

#endif
