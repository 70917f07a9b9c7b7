// What differs between processors: the floating-point control register and the spin hint.
#ifndef RABBET_MACHINE_H
#define RABBET_MACHINE_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

enum {
  FLOAT_MODE_IEEE = 0x1f80,  // round to nearest, no traps
  FLOAT_MODE_FLUSH = 0x8040, // denormal operands and results are zero
  FLOAT_MODE_FLAGS = 0x003f, // which exceptions have occurred
};
static inline uint64_t get_float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static inline void spin_hint(void) { _mm_pause(); }

#elif defined(__aarch64__)

enum { FLOAT_MODE_IEEE = 0, FLOAT_MODE_FLUSH = 1 << 24, FLOAT_MODE_FLAGS = 0 };
static inline uint64_t get_float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode)); }
static inline void spin_hint(void) { __asm__ volatile("isb"); }

#else
#error "Rabbet runs on x86-64 and AArch64"
#endif

// A kernel gives the same bits on every thread, whatever mode the thread was in before.
static inline void enter_kernel_mode(bool flush_denormals) {
  uint64_t mode = FLOAT_MODE_IEEE | (flush_denormals ? FLOAT_MODE_FLUSH : 0);
  if ((get_float_mode() & ~(uint64_t)FLOAT_MODE_FLAGS) != mode)
    set_float_mode(mode);
}

static inline int64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

#endif
