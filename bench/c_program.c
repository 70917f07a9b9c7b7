// Calls the exported library `net` on the tensors that it reads, as c_program.py asks.
//
// A request is whether to reset, how many calls to make, and then each input: its `rabbet_tensor`,
// its size and its bytes.
// A reply is the last call's nanoseconds and the number of outputs. For each, the program then sends
// its `rabbet_tensor`, and as many of its bytes as it is asked for.
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void receive(void *data, int64_t size) {
  if (size && fread(data, size, 1, stdin) != 1)
    exit(0);
}

static int64_t number(void) {
  int64_t value;
  receive(&value, sizeof value);
  return value;
}

static void reply(const void *data, int64_t size) {
  fwrite(data, 1, size, stdout);
  fflush(stdout);
}

static int report(net_context *context) {
  fprintf(stderr, "%s\n", net_error(context));
  return 1;
}

int main(int argc, char **argv) {
  net_context *context = net_create(argc > 1 ? atoi(argv[1]) : 0);
  rabbet_tensor inputs[net_INPUT_COUNT + 1], outputs[net_OUTPUT_COUNT + 1];
  while (context) {
    if (number())
      net_reset(context);
    int64_t calls = number(), start = 0;
    for (int i = 0; i < net_INPUT_COUNT; i++) {
      receive(&inputs[i], sizeof inputs[i]);
      int64_t size = number();
      receive(inputs[i].data = malloc(size), size);
    }
    for (; calls > 0; calls--) {
      start = now();
      if (net_run(context, inputs, outputs) != 0)
        return report(context);
    }
    int64_t header[] = {now() - start, net_OUTPUT_COUNT};
    reply(header, sizeof header);
    for (int i = 0; i < net_OUTPUT_COUNT; i++) {
      reply(&outputs[i], sizeof outputs[i]);
      reply(outputs[i].data, number());
    }
    for (int i = 0; i < net_INPUT_COUNT; i++)
      free(inputs[i].data);
  }
  return report(context);
}
