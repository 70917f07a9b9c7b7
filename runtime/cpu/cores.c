#define _GNU_SOURCE
#include "cores.h"

#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CPUS = 1 << 14 };

// Paths are on the heap, as the caller's stack may be small.
static FILE *open_in(const char *folder, const char *name) {
  char *path;
  if (asprintf(&path, "%s/%s", folder, name) < 0)
    return NULL;
  FILE *file = fopen(path, "re");
  free(path);
  return file;
}

// Returns how many of the two numbers the file begins with. "max" is not one.
static int read_numbers(const char *folder, const char *name, long *first, long *second) {
  FILE *file = open_in(folder, name);
  if (!file)
    return 0;
  int count = fscanf(file, "%ld %ld", first, second);
  fclose(file);
  return count;
}

// A fraction is rounded down: more threads than that would be throttled in mid-call.
static int64_t within_quota(const char *folder, int64_t cores) {
  long quota, period, unused;
  bool is_set = read_numbers(folder, "cpu.max", &quota, &period) == 2 || // version 2, then 1
                (read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused) == 1 &&
                 read_numbers(folder, "cpu.cfs_period_us", &period, &unused) == 1);
  return is_set && quota > 0 && period > 0 && quota / period < cores ? quota / period : cores;
}

static bool controls_cpu(char *controllers) {
  for (char *name; (name = strsep(&controllers, ","));)
    if (strcmp(name, "cpu") == 0)
      return true;
  return false;
}

int64_t rabbet_within_quotas(const char *root, int64_t cores) {
  FILE *groups = open_in(root, "proc/self/cgroup");
  if (!groups)
    return cores;
  char *line = NULL, *folder;
  for (size_t size = 0; getline(&line, &size, groups) >= 0;) {
    char *path = line; // The line is "number:controllers:path".
    strsep(&path, ":");
    char *controllers = strsep(&path, ":");
    if (!path || (*controllers && !controls_cpu(controllers)))
      continue;
    path[strcspn(path, "\n")] = 0;
    // The process's own group, then its ancestors up to the one that a container mounts.
    for (char *end = strchr(path, 0); end; end = strrchr(path, '/')) {
      *end = 0;
      if (asprintf(&folder, "%s/sys/fs/cgroup%s%s", root, *controllers ? "/cpu" : "", path) < 0)
        continue;
      cores = within_quota(folder, cores);
      free(folder);
    }
  }
  free(line);
  fclose(groups);
  return cores > 1 ? cores : 1;
}

int64_t available_cores(void) {
  cpu_set_t allowed[MOST_CPUS / CPU_SETSIZE];
  if (sched_getaffinity(0, sizeof allowed, allowed) != 0)
    return 1;
  return rabbet_within_quotas("", CPU_COUNT_S(sizeof allowed, allowed));
}
