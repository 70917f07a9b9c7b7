// Exchanges among the threads of a warp. The member mask is each instruction's last operand.
#include "registers.h"

static Lanes members_of(Site site, Lanes lanes) {
  return operand32(site, site.warp->in->count - 1) & lanes;
}

typedef enum { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BUTTERFLY, SHUFFLE_INDEX } Shuffle;

// shfl d|p, value, lane or distance, segment mask and clamp, members
OPERATION(shfl) {
  Row values;
  memcpy(values, warp->low[in->operands[2]], sizeof values);
  Shuffle mode = in->form.variant;
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    int self = lane, b = operand32(site, 3) & 31, c = operand32(site, 4);
    int segment = c >> 8 & 31, first = self & segment, bound = first | (c & 31 & ~segment);
    int source = mode == SHUFFLE_UP          ? self - b
                 : mode == SHUFFLE_DOWN      ? self + b
                 : mode == SHUFFLE_BUTTERFLY ? self ^ b
                                             : first | (b & ~segment);
    bool inside = mode == SHUFFLE_UP ? source >= bound : source <= bound;
    if (!inside)
      source = self;
    // The value from an absent thread is undefined, but may go unused. All ones is a NaN.
    set_operand(site, 0, members_of(site, lanes) >> source & 1 ? values[source] : UINT32_MAX);
    set_operand(site, 1, inside);
  }
}

#define VOTE(name, expression)                                                                     \
  OPERATION(vote_##name) {                                                                         \
    Lanes all_votes = true_lanes(warp, in->operands[1]);                                           \
    FOR_LANES(lane, lanes) {                                                                       \
      Site site = {warp, lane};                                                                \
      Lanes members = members_of(site, lanes), votes = all_votes & members;                        \
      set_operand(site, 0, expression);                                                            \
    }                                                                                              \
  }

VOTE(ballot, votes)
VOTE(any, votes != 0)
VOTE(all, votes == members)
VOTE(uni, votes == 0 || votes == members)

// Folds `expression` of the running `total` and each member's `value`, for a thread with `own`.
#define FOLD(name, initial, expression)                                                            \
  OPERATION(name) {                                                                                \
    s64 values[LANES];                                                                             \
    FOR_LANES(lane, lanes)                                                                         \
      values[lane] = extend(in->form.type, get_u64(warp, in->operands[1], lane));                  \
    FOR_LANES(lane, lanes) {                                                                       \
      Site site = {warp, lane};                                                                \
      __attribute__((unused)) s64 own = values[lane];                                              \
      s64 total = initial;                                                                         \
      FOR_LANES(member, members_of(site, lanes)) {                                                 \
        s64 value = values[member];                                                                \
        total = expression;                                                                        \
      }                                                                                            \
      set_operand(site, 0, total);                                                                 \
    }                                                                                              \
  }

FOLD(redux_add, 0, total + value)
FOLD(redux_min, own, value < total ? value : total)
FOLD(redux_max, own, value > total ? value : total)
FOLD(redux_and, own, total & value)
FOLD(redux_or, own, total | value)
FOLD(redux_xor, 0, total ^ value)
FOLD(match_any, 0, total | (s64)(value == own) << member)

// elect leader|elected, members
OPERATION(elect) {
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    unsigned leader = __builtin_ctz(members_of(site, lanes));
    set_operand(site, 0, leader);
    set_operand(site, 1, lane == leader);
  }
}

OPERATION(activemask) { FOR_LANES(lane, lanes) set_operand((Site){warp, lane}, 0, lanes); }
