// A stand-in for libcuda.so.1. cuda.bindings finds every function through cuGetProcAddress_v2,
// which asks libcuda_shim.py.
#include <stdint.h>
#include <string.h>

void *(*find_function)(const char *name, int version);

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                        int *status) {
  *function = strcmp(name, "cuGetProcAddress") ? find_function(name, version)
                                               : (void *)cuGetProcAddress_v2;
  if (status)
    *status = !*function; // CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND is 1.
  return 0;
}
