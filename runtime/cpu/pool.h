// Persistent threads that share out the tasks of one kernel at a time.
//
// Pools belong to the process and not to a model, so models that run in turn use the same threads.
#ifndef RABBET_POOL_H
#define RABBET_POOL_H

#include <stdbool.h>
#include <stdint.h>

typedef void kernel_function(const int64_t *arguments, int64_t task, void *scratch);

struct job {
  kernel_function *kernel;
  const int64_t *arguments;
  int64_t tasks;
  char *scratch; // thread i has the `scratch_stride` bytes from i * scratch_stride
  int64_t scratch_stride;
  bool flush_denormals;
};

struct pool;

// Borrows a pool of `threads` threads, the caller being one of them. Returns NULL if `limit` such
// pools are already lent, in which case the cores are busy and the caller had better work alone.
struct pool *pool_acquire(int64_t threads, int64_t limit);
void pool_release(struct pool *pool);

// Runs every task of `job`, on the calling thread alone if `pool` is NULL. Changes the caller's
// floating-point mode.
void pool_run(struct pool *pool, const struct job *job);

#endif
