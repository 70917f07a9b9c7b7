// Persistent threads that share out the tasks of one kernel at a time.
//
// Pools belong to the process and not to a model, so models that run in turn use the same threads.
#ifndef RABBET_POOL_H
#define RABBET_POOL_H

#include <stdbool.h>
#include <stdint.h>

// `task` has the task's number in its low 48 bits. If tasks are cut, the next byte says which part
// this is, and the top byte which is the last.
typedef void kernel_function(const int64_t *arguments, int64_t task, void *scratch);

struct job {
  kernel_function *kernel;
  const int64_t *arguments;
  int64_t tasks;
  int64_t parts; // the most that a task can be cut into
  char *scratch; // thread i has the `scratch_stride` bytes from i * scratch_stride
  int64_t scratch_stride;
  bool flush_denormals;
};

struct pool;

// Borrows a pool of `threads` threads, the caller being one of them. Returns NULL if `limit` such
// pools are already lent, in which case the cores are busy and the caller had better work alone.
struct pool *pool_acquire(int64_t threads, int64_t limit);
void pool_release(struct pool *pool);

// When the last user is removed, all workers end, and their library can be unloaded.
void pool_add_user(void);
void pool_remove_user(void);

// How many parts of each task finish soonest on so many threads.
__attribute__((visibility("default"))) int64_t rabbet_parts(int64_t tasks, int64_t most,
                                                            int64_t threads);

// Runs every task of `job`, on the calling thread alone if `pool` is NULL. Changes the caller's
// floating-point mode.
void pool_run(struct pool *pool, const struct job *job);

#endif
