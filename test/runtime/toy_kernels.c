// Kernels in the CPU calling convention, for testing the runtime with no compiler in the way.
// toy_kernels.ptx has the first five for the GPU. Each has one task for each element.
#include <stdint.h>

#define KERNEL(name) void name(const int64_t *arguments, int64_t task, void *scratch)
#define INTS(position) ((int64_t *)arguments[position])

// (a, b) -> a + b
KERNEL(add) { INTS(2)[task] = INTS(0)[task] + INTS(1)[task]; }

// (a, b) -> a < b
KERNEL(less) { ((uint8_t *)arguments[2])[task] = INTS(0)[task] < INTS(1)[task]; }

// () -> start + i, with the extent start
KERNEL(iota) { INTS(0)[task] = arguments[1] + task; }

// (a) -> the last element that is not below the extent bound, or INT64_MIN; one task; extents n, bound
KERNEL(find_bad) {
  INTS(1)[0] = INT64_MIN;
  for (int64_t i = 0; i < arguments[2]; i++)
    if (INTS(0)[i] >= arguments[3])
      INTS(1)[0] = INTS(0)[i];
}

// (a) -> a[i + offset], with the extent offset
KERNEL(shifted) { INTS(1)[task] = INTS(0)[task + arguments[2]]; }

// (x: f32) -> x / 3
KERNEL(third) { ((float *)arguments[1])[task] = ((float *)arguments[0])[task] / 3; }

// () -> the sum of n copies of i, by way of scratch memory, plus how far that is from aligned
KERNEL(via_scratch) {
  volatile int64_t *copies = scratch;
  int64_t sum = (int64_t)((uintptr_t)scratch % 64);
  for (int64_t i = 0; i < arguments[1]; i++)
    copies[i] = task;
  for (int64_t i = 0; i < arguments[1]; i++)
    sum += copies[i];
  INTS(0)[task] = sum;
}

// () -> the address of this thread's scratch. The first task to start waits for all of the others,
// of which there are n - 1, so it hangs unless another thread steals the rest of its share.
KERNEL(stall) {
  static int64_t started, finished;
  if (__atomic_fetch_add(&started, 1, __ATOMIC_SEQ_CST) == 0) {
    while (__atomic_load_n(&finished, __ATOMIC_SEQ_CST) < arguments[1] - 1) {
    }
    started = finished = 0;
  } else {
    __atomic_fetch_add(&finished, 1, __ATOMIC_SEQ_CST);
  }
  INTS(0)[task] = (int64_t)scratch;
}

// (x: f64) -> cos(x), from the process's libm
double cos(double);
KERNEL(cosine) { ((double *)arguments[1])[task] = cos(((double *)arguments[0])[task]); }
