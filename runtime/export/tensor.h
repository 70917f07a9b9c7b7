#ifndef RABBET_TENSOR_H
#define RABBET_TENSOR_H

#include <stdint.h>

#define RABBET_MAX_RANK 32

/* ONNX's numbers. A bool is a byte, and a 4-bit integer is the low half of a byte of its own. */
enum {
  RABBET_FLOAT32 = 1,
  RABBET_UINT8 = 2,
  RABBET_INT8 = 3,
  RABBET_UINT16 = 4,
  RABBET_INT16 = 5,
  RABBET_INT32 = 6,
  RABBET_INT64 = 7,
  RABBET_BOOL = 9,
  RABBET_FLOAT16 = 10,
  RABBET_FLOAT64 = 11,
  RABBET_UINT32 = 12,
  RABBET_UINT64 = 13,
  RABBET_BFLOAT16 = 16,
  RABBET_FLOAT8_E4M3FN = 17,
  RABBET_FLOAT8_E4M3FNUZ = 18,
  RABBET_FLOAT8_E5M2 = 19,
  RABBET_FLOAT8_E5M2FNUZ = 20,
  RABBET_UINT4 = 21,
  RABBET_INT4 = 22
};

/* Its elements are dense, in row-major order. */
typedef struct {
  void *data;
  int32_t dtype, rank;
  int64_t shape[RABBET_MAX_RANK];
} rabbet_tensor;

#endif
