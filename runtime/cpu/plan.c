#define _GNU_SOURCE
#include "plan.h"

#include <string.h>

#include "machine.h"
#include "pool.h"

enum { LOOP_PAUSES_AFTER_NS = 50000000 };

static void record(struct timer *timer, int64_t start) {
  if (timer->count++ == 0)
    timer->first_start_ns = start;
  timer->total_ns += now_ns() - start;
}

// The pool is borrowed when a launch first has use for it, and kept until `rabbet_run` returns.
static void launch(const struct frame *frame, const int64_t *op, struct pool **pool) {
  struct job job = {
      .kernel = (kernel_function *)op[2],
      .flush_denormals = op[3],
      .tasks = frame->registers[op[4]],
      .parts = frame->registers[op[5]],
      .arguments = frame->arguments,
      .scratch = frame->scratch,
      .scratch_stride = frame->scratch_stride,
  };
  if (job.tasks <= 0)
    return;
  int64_t start = frame->timers ? now_ns() : 0;
  for (int64_t i = 0; i < op[6]; i++)
    frame->arguments[i] = frame->registers[op[7 + i]];
  if (!*pool && (job.tasks > 1 || job.parts > 1) && frame->threads > 1)
    *pool = pool_acquire(frame->threads, frame->pool_limit);
  pool_run(*pool, &job);
  if (frame->timers)
    record(&frame->timers[op[1]], start);
}

static bool is_time_to_pause(int64_t *deadline) {
  int64_t now = now_ns();
  if (*deadline == 0)
    *deadline = now + LOOP_PAUSES_AFTER_NS;
  return now > *deadline;
}

static int64_t interpret(const struct frame *frame, int64_t position, struct pool **pool) {
  const int64_t *registers = frame->registers;
  int64_t deadline = 0;
  for (;;) {
    const int64_t *op = frame->plan + position;
    switch ((enum opcode)op[0]) {
    case OP_STOP:
      return position;
    case OP_LAUNCH:
      launch(frame, op, pool);
      position += 7 + op[6];
      break;
    case OP_COPY:
      if (registers[op[3]] > 0)
        memcpy((void *)registers[op[1]], (const void *)registers[op[2]], (size_t)registers[op[3]]);
      position += 4;
      break;
    case OP_JUMP:
      if (op[1] < position && is_time_to_pause(&deadline))
        return position;
      position = op[1];
      break;
    case OP_JUMP_UNLESS:
      position = *(const uint8_t *)registers[op[1]] ? position + 3 : op[2];
      break;
    case OP_REQUIRE_EQ:
      if (registers[op[1]] != registers[op[2]])
        return position;
      position += 3;
      break;
    case OP_REQUIRE_LE:
      if (registers[op[1]] > registers[op[2]])
        return position;
      position += 3;
      break;
    case OP_CHECK_INDEX:
      if (*(const int64_t *)registers[op[1]] != INT64_MIN)
        return position;
      position += 2;
      break;
    }
  }
}

int64_t rabbet_run(const struct frame *frame, int64_t position) {
  uint64_t callers_mode = get_float_mode();
  struct pool *pool = NULL;
  position = interpret(frame, position, &pool);
  pool_release(pool);
  set_float_mode(callers_mode);
  return position;
}
