// Creates, runs and destroys contexts of two models from several threads, with bad calls among them.
#define _POSIX_C_SOURCE 200809L
#include <assert.h>
#include <dirent.h>
#include <pthread.h>
#include <stddef.h>
#include <string.h>

#include "net.h"
#include "other.h"

enum { ROWS = 400, CALLERS = 3 };

static void run_net(int threads, float *x) {
  char keep[ROWS + 2] = {1, 0, 7};
  int64_t index = 1, count = 2;
  rabbet_tensor out[net_OUTPUT_COUNT], in[net_INPUT_COUNT] = {
    {x, RABBET_FLOAT32, 2, {ROWS, 64}}, {keep, RABBET_BOOL, 1, {ROWS + 2}},
    {&index, RABBET_INT64, 0, {0}}, {&count, RABBET_INT64, 0, {0}}};
  net_context *context = net_create(threads);
  assert(net_run(context, in, out) == 0 && out[net_OUTPUT_kept].shape[0] == 2);
  assert(net_run(context, NULL, out) != 0 && net_run(context, in, NULL) != 0);
  index = ROWS;
  assert(net_run(context, in, out) != 0 && strstr(net_error(context), "out of range"));
  index = 0, count = INT64_MAX;
  assert(net_run(context, in, out) != 0 && strstr(net_error(context), "out of memory"));
  count = 1, in[0].rank = 99;
  assert(net_run(context, in, out) != 0);
  in[0].rank = 2;
  assert(net_run(context, in, out) == 0 && !*net_error(context));
  net_destroy(context);
}

static void run_other(float *x) {
  rabbet_tensor out, in = {x, RABBET_FLOAT32, 2, {ROWS, 64}};
  other_context *context = other_create(0);
  for (int call = 1; call <= 4; call++)
    assert(other_run(context, &in, &out) == 0 && *(float *)out.data == call * 2.0f);
  other_reset(context);
  assert(other_run(context, &in, &out) == 0 && *(float *)out.data == 2.0f);
  other_destroy(context);
}

static void *cycle(void *unused) {
  static float x[ROWS * 64] = {2.0f};
  for (int i = 0; i < CYCLES; i++)
    run_net(1 + i % 3, x), run_other(x);
  return unused;
}

static int count_threads(void) {
  int count = 0;
  DIR *tasks = opendir("/proc/self/task");
  while (readdir(tasks))
    count++;
  closedir(tasks);
  return count;
}

int main(void) {
  assert(!net_create(-1) && strstr(net_error(NULL), "threads") && net_run(NULL, NULL, NULL));
  net_destroy(NULL);
  pthread_t callers[CALLERS];
  for (int i = 0; i < CALLERS; i++)
    pthread_create(&callers[i], NULL, cycle, NULL);
  for (int i = 0; i < CALLERS; i++)
    pthread_join(callers[i], NULL);
  // Two entries are . and .., and a sanitizer has a thread. A joined one is listed for a moment.
  for (int looks = 0; count_threads() > 4; looks++)
    assert(looks < 100000);
  return 0;
}
