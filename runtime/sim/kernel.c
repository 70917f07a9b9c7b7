// Turning the decoder's listing into instructions, and ranking them for reconvergence.
#include "machine.h"

#include <stdlib.h>

enum { NONE = -1 };

// The latest successor of `pc` that has no rank yet.
static int64_t next_unranked(const Kernel *kernel, const uint64_t *values, uint32_t pc) {
  const Instruction *in = &kernel->code[pc];
  bool branches = in->form.run == op_bra || in->form.run == op_brx;
  bool falls_through = in->guard || !(branches || in->form.run == op_exit);
  int64_t latest = falls_through && !kernel->code[pc + 1].rank ? (int64_t)pc + 1 : NONE;
  for (uint32_t i = in->form.run == op_brx; branches && i < in->count; i++) {
    int64_t target = values[in->operands[i]];
    if (target > latest && !kernel->code[target].rank)
      latest = target;
  }
  return latest;
}

// Ranks are a reverse postorder, so threads that reach a join wait there for those still on their
// way, wherever the compiler placed the blocks. Ties keep the order of the text.
static void rank_instructions(Kernel *kernel, const uint64_t *values, uint32_t *stack) {
  uint32_t depth = 0, rank = kernel->listing.length;
  stack[depth++] = 0;
  while (depth) {
    uint32_t pc = stack[depth - 1];
    kernel->code[pc].rank = UINT32_MAX;
    int64_t next = next_unranked(kernel, values, pc);
    if (next == NONE)
      kernel->code[stack[--depth]].rank = rank--;
    else
      stack[depth++] = next;
  }
}

// The listing ends with an exit, and its branches name only labels. Returns NULL without memory.
EXPORT Kernel *create_kernel(const Listing *listing) {
  Kernel *kernel = malloc(sizeof(Kernel) + listing->length * sizeof(Instruction));
  uint64_t *values = calloc(listing->slots, sizeof *values);
  uint32_t *stack = malloc(listing->length * sizeof *stack);
  bool created = kernel && values && stack;
  if (created) {
    kernel->listing = *listing;
    const uint32_t *word = listing->words;
    for (uint32_t pc = 0; pc < listing->length; pc++, word += 4 + word[3])
      kernel->code[pc] = (Instruction){.form = listing->forms[word[0]], .line = word[1],
                                       .guard = word[2], .count = word[3], .operands = word + 4};
    for (uint32_t i = 0; i < listing->constant_count; i++)
      values[listing->constants[i].slot] = listing->constants[i].value;
    rank_instructions(kernel, values, stack);
    created = mark_fragments(kernel);
  }
  if (!created) {
    free(kernel);
    kernel = NULL;
  }
  free(values);
  free(stack);
  return kernel;
}

EXPORT void destroy_kernel(Kernel *kernel) { free(kernel); }
