// A session's state, kept as rabbet_runtime/state.py keeps it.
//
// `sized` has each group's shape before the call, and the program sets the shape `after` it.
#include <string.h>

#include "model.h"

enum { LEAST_BYTES = 1 << 16, COUNTLESS = 1 << 30 };

static bool only_appends(const struct group *group) { return group->buffers && !group->currents; }

static int64_t stored_bytes(struct context *c, int64_t g, rabbet_tensor *shape) {
  shape->rank = c->program->sized[g].rank;
  return bytes_of(c, shape, c->program->groups[g].stored_item_size);
}

// Whether the call starts from what the group holds. If so, that is its shape before the call.
bool take_held(struct context *c, int64_t g) {
  bool is_kept = c->states[g].is_held && (c->is_spare_kept || !c->program->groups[g].is_hidden);
  if (is_kept)
    c->sized[g] = c->states[g].held;
  return is_kept;
}

// How many rows of `width` elements a buffer that grows has room for in this call.
int64_t grown_rows(struct context *c, int64_t g, int64_t width) {
  struct state *state = &c->states[g];
  int64_t needed = stored_bytes(c, g, &state->after);
  int64_t row_bytes = multiply(c, width, c->program->groups[g].stored_item_size);
  state->capacity = state->is_held ? state->held_capacity : 0;
  if (state->capacity < maximum(needed, LEAST_BYTES))
    state->capacity = maximum(maximum(2 * state->capacity, add(c, needed, needed / 4)), LEAST_BYTES);
  return row_bytes ? state->capacity / row_bytes : COUNTLESS;
}

void fixed_rows(struct context *c, int64_t g, int64_t rows, int64_t width) {
  int64_t size = multiply(c, multiply(c, rows, width), c->program->groups[g].stored_item_size);
  c->states[g].capacity = maximum(stored_bytes(c, g, &c->states[g].after), size);
}

static void place_state(struct context *c, int64_t g, bool is_spare_kept) {
  const struct group *group = &c->program->groups[g];
  struct state *state = &c->states[g];
  int64_t size = stored_bytes(c, g, &c->sized[g]);
  size_t shape_bytes = (size_t)c->sized[g].rank * sizeof(int64_t);
  bool is_new = !state->is_held || memcmp(state->held.shape, c->sized[g].shape, shape_bytes) != 0;
  for (int64_t i = 0; i < group->count; i++) {
    struct block *current = &state->current[i], *spare = &state->spare[i];
    enlarge(c, current, maximum(size, state->capacity));
    if (is_new)
      memset(current->data, 0, (size_t)size);
    if (group->currents)
      c->registers[group->currents[i]] = (int64_t)current->data;
    if (group->currents && group->buffers) {
      enlarge(c, spare, maximum(size, state->capacity));
      if (!is_spare_kept)
        memcpy(spare->data, current->data, (size_t)size);
    }
    if (group->buffers)
      c->registers[group->buffers[i]] = (int64_t)(only_appends(group) ? current : spare)->data;
  }
  state->held_capacity = state->capacity;
}

void place_states(struct context *c) {
  bool is_spare_kept = c->is_spare_kept;
  c->is_spare_kept = false;
  for (int64_t g = 0; g < c->program->group_count; g++)
    place_state(c, g, is_spare_kept);
}

// For a group with no buffers, whose outputs are written whole.
void place_next_state(struct context *c, int64_t g) {
  const struct group *group = &c->program->groups[g];
  struct state *state = &c->states[g];
  for (int64_t i = 0; i < group->count; i++) {
    reserve(c, &state->spare[i], stored_bytes(c, g, &state->after));
    c->registers[group->outputs[i]] = (int64_t)state->spare[i].data;
  }
}

static bool fills(struct context *c, int64_t g, int64_t symbol) {
  bool has_symbol = false;
  for (int axis = 0; axis < c->program->sized[g].rank; axis++)
    has_symbol |= c->program->groups[g].symbols[axis] == symbol;
  for (int axis = 0; axis < c->program->sized[g].rank; axis++)
    has_symbol &= c->states[g].after.shape[axis] != 0;
  return has_symbol;
}

// An output that is empty along an axis where other state is not stands for "no change".
static bool is_placeholder(struct context *c, int64_t g) {
  for (int axis = 0; axis < c->program->sized[g].rank; axis++) {
    int64_t symbol = c->program->groups[g].symbols[axis];
    if (symbol >= 0 && c->states[g].after.shape[axis] == 0)
      for (int64_t other = 0; other < c->program->group_count; other++)
        if (fills(c, other, symbol))
          return true;
  }
  return false;
}

void commit_states(struct context *c) {
  for (int64_t g = 0; g < c->program->group_count; g++) {
    struct state *state = &c->states[g];
    bool is_unchanged = is_placeholder(c, g);
    state->held = is_unchanged ? c->sized[g] : state->after;
    state->is_held = true;
    if (!is_unchanged && !only_appends(&c->program->groups[g])) {
      struct block *next = state->spare;
      state->spare = state->current;
      state->current = next;
    }
  }
  c->is_spare_kept = true;
}
