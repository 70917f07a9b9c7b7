// The interpreter of plans. rabbet_runtime/cpu/native.py mirrors these declarations.
//
// A plan is an array of 64-bit words: an opcode, then its operands. Addresses and extents are in
// numbered registers, so one plan serves every shape and every concurrent call.
#ifndef RABBET_PLAN_H
#define RABBET_PLAN_H

#include <stdint.h>

enum opcode {
  OP_STOP,        //
  OP_LAUNCH,      // timer, kernel address, flush denormals, tasks and parts registers, n, n registers
  OP_COPY,        // destination register, source register, size register
  OP_JUMP,        // position
  OP_JUMP_UNLESS, // register with the address of a bool, position
  OP_REQUIRE_EQ,  // register, register
  OP_REQUIRE_LE,  // register, register
  OP_CHECK_INDEX, // register with the address of an int64
};

struct timer {
  int64_t first_start_ns, total_ns, count;
};

// The state of one call.
struct frame {
  const int64_t *plan;
  const int64_t *registers;
  int64_t *arguments; // room for those of the widest launch
  char *scratch;
  int64_t scratch_stride;
  int64_t threads;
  int64_t pool_limit;
  struct timer *timers; // NULL unless profiling
};

// Runs from `position`, and returns the position of the instruction that needs the caller: a stop, a
// check that failed, or a backward jump that was not taken so that signals can be handled.
__attribute__((visibility("default"))) int64_t rabbet_run(const struct frame *frame,
                                                          int64_t position);

#endif
