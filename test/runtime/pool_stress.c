// Several callers run a plan with every opcode on pools of several sizes, for ASan and TSan to watch.
#undef NDEBUG
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "plan.h"
#include "pool.h"

kernel_function add, less, via_scratch;

enum { CALLERS = 4, CALLS = 150, ITERATIONS = 4, SCRATCH_WORDS = 16 };
enum { X, SUM, NEXT, I, NEXT_I, FLAG, ONE, COUNT, WORST, N, BYTES, WORDS, UNIT, EIGHT, REGISTERS };
enum { LOOP = 17, END = 70 };

static void call(int64_t threads, int64_t n) {
  // x = 16 * arange(n); sum = 0; then ITERATIONS times, sum += 2 * x.
  const int64_t plan[] = {
      OP_REQUIRE_LE, N, BYTES,
      OP_LAUNCH, 0, (int64_t)via_scratch, 0, N, UNIT, 2, X, WORDS,
      OP_CHECK_INDEX, WORST,
      OP_REQUIRE_EQ, N, N,
      [LOOP] = OP_LAUNCH, 1, (int64_t)less, 0, UNIT, UNIT, 3, I, COUNT, FLAG,
      OP_JUMP_UNLESS, FLAG, END,
      OP_LAUNCH, 2, (int64_t)add, 1, N, UNIT, 3, SUM, X, NEXT,
      OP_LAUNCH, 3, (int64_t)add, 0, N, UNIT, 3, NEXT, X, SUM,
      OP_LAUNCH, 4, (int64_t)add, 0, UNIT, UNIT, 3, I, ONE, NEXT_I,
      OP_COPY, I, NEXT_I, EIGHT,
      OP_COPY, NEXT, SUM, BYTES,
      OP_JUMP, LOOP,
      [END] = OP_STOP,
  };
  int64_t *x = malloc(8 * n), *sum = calloc(n, 8), *next = malloc(8 * n);
  int64_t i = 0, next_i, one = 1, count = ITERATIONS, worst = INT64_MIN, arguments[3];
  uint8_t flag;
  const int64_t registers[REGISTERS] = {
      (int64_t)x,      (int64_t)sum,  (int64_t)next, (int64_t)&i,     (int64_t)&next_i,
      (int64_t)&flag,  (int64_t)&one, (int64_t)&count, (int64_t)&worst,
      [N] = n, [BYTES] = 8 * n, [WORDS] = SCRATCH_WORDS, [UNIT] = 1, [EIGHT] = 8,
  };
  struct timer timers[5] = {0};
  char *scratch = aligned_alloc(64, 8 * SCRATCH_WORDS * threads);
  struct frame frame = {plan, registers, arguments, scratch, 8 * SCRATCH_WORDS, threads, 2, timers};

  for (int64_t position = 0; (position = rabbet_run(&frame, position)) != END; position = LOOP)
    assert(plan[position] == OP_JUMP);

  for (int64_t k = 0; k < n; k++)
    assert(next[k] == 2 * ITERATIONS * SCRATCH_WORDS * k);
  assert(timers[1].count == ITERATIONS + 1);
  free(x), free(sum), free(next), free(scratch);
}

static void *caller(void *seed) {
  for (int i = 0; i < CALLS; i++) {
    int64_t most_tasks = i % 2 ? 10 : 3000;
    call(1 + rand_r(seed) % 4, rand_r(seed) % most_tasks);
    if (i % 10 == 0)
      usleep(3000); // long enough for the workers to fall asleep
  }
  return NULL;
}

int main(void) {
  pthread_t callers[CALLERS];
  unsigned seeds[CALLERS];
  for (unsigned i = 0; i < CALLERS; i++) {
    seeds[i] = i;
    pthread_create(&callers[i], NULL, caller, &seeds[i]);
  }
  for (unsigned i = 0; i < CALLERS; i++)
    pthread_join(callers[i], NULL);
}
