// How many cores this process may keep busy.
#ifndef RABBET_CORES_H
#define RABBET_CORES_H

#include <stdint.h>

// Its affinity, within its cgroups' quotas.
int64_t available_cores(void);

// As many of `cores` as the quotas allow, and at least one. `root` is where /proc and /sys are.
__attribute__((visibility("default"))) int64_t rabbet_within_quotas(const char *root,
                                                                    int64_t cores);

#endif
