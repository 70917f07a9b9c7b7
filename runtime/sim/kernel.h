// A decoded kernel. The enums and Form mirror rabbet_runtime/sim/core.py.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { LANES = 32, WARPGROUP = 4, MAX_WARPS = 32 };
typedef uint32_t Lanes; // one bit for each thread of a warp
#define ALL_LANES UINT32_MAX

typedef enum {
  U8, U16, U32, U64, S8, S16, S32, S64,
  F16, BF16, TF32, F32, F64, E4M3, E5M2, F16X2, BF16X2, F32X2
} Type;
typedef enum { NEAREST, TO_ZERO, DOWN, UP, NEAREST_AWAY } Rounding;
typedef enum { GENERIC, GLOBAL, SHARED, LOCAL, PARAM } Space;

enum {
  FLUSH = 1 << 0,        // .ftz
  SATURATE = 1 << 1,     // .sat
  FINITE = 1 << 2,       // .satfinite
  RELU = 1 << 3,         // .relu
  KEEP_NAN = 1 << 4,     // .NaN
  INTEGRAL = 1 << 5,     // .rni, .rzi, .rmi, .rpi
  TRANSPOSE = 1 << 6,    // .trans
  NONCOHERENT = 1 << 7,  // .nc
  STRONG = 1 << 8,       // .volatile, .relaxed, .acquire, .release
  CARRY_OUT = 1 << 9,    // .cc
  CARRY_IN = 1 << 10,    // addc, subc, madc
  WHOLE_WARP = 1 << 11,  // waits for all the warp's live threads
  MEMBER_MASK = 1 << 12, // waits for the threads that its last operand names
  MOVE = 1 << 13,        // copies one register to another
  CLUSTER = 1 << 14,     // names .shared::cluster
  FRAGMENT = 1 << 15,    // has an operand that some wgmma holds a matrix in; create_kernel sets it
};

// The first slots of the register file. Constants, labels and registers follow.
enum {
  SINK, CARRY, THREAD_INDEX, BLOCK_SIZE = THREAD_INDEX + 3, BLOCK_INDEX = BLOCK_SIZE + 3,
  GRID_SIZE = BLOCK_INDEX + 3, LANE_INDEX = GRID_SIZE + 3, WARP_INDEX, LANES_BELOW, LANES_ABOVE,
  DYNAMIC_SHARED_SIZE
};

// Where each space starts. Adding WINDOW to such an address makes it generic.
enum { SHARED_BASE = 1 << 10, LOCAL_BASE = 1 << 24, PARAM_BASE = 1 << 25 };
#define WINDOW (UINT64_C(1) << 62)

typedef struct Warp Warp;
typedef struct Instruction Instruction;

// The decoder finds an operation by its exported name. `lanes` is never empty.
typedef void Operation(Warp *warp, const Instruction *in, Lanes lanes);
#define OPERATION(name) EXPORT void op_##name(Warp *warp, const Instruction *in, Lanes lanes)

// What an opcode and its modifiers decode to.
typedef struct {
  Operation *run;
  uint32_t flags;
  uint32_t variant; // a vector's length, a comparison, a tile's width: the operation says which
  uint8_t type, source, rounding, space;
  uint8_t second_source; // of a matrix product
} Form;

struct Instruction {
  Form form;
  const uint32_t *operands; // slots; an address takes two, its base and its offset
  uint32_t count;
  int32_t guard; // a predicate's slot, negative for its complement, or 0
  uint32_t line;
  uint32_t rank; // of divergent threads, those at the lowest rank run first
};

typedef struct {
  uint64_t slot, value;
} Constant;

// The decoder owns these arrays and keeps them alive.
typedef struct {
  const Form *forms;
  const uint32_t *words; // for each instruction: form, line, guard, count, operands
  const Constant *constants;
  const uint8_t *wide; // for each slot, whether it has 64 bits
  uint32_t length, constant_count, slots, local_bytes;
} Listing;

typedef struct {
  Listing listing;
  Instruction code[];
} Kernel;

// Kept for each instruction of a launch.
typedef struct {
  uint64_t instructions, multiply_adds;
  uint64_t global_load_bytes, global_store_bytes, sectors, sector_bytes_used;
  uint64_t wavefronts, ideal_wavefronts;
} Counters;

static inline unsigned bits_of(Type type) {
  static const uint8_t bits[] = {8,  16, 32, 64, 8,  16, 32, 64,
                                 16, 16, 32, 32, 64, 8, 8, 32, 32, 64};
  return bits[type];
}

static inline bool is_signed(Type type) { return type >= S8 && type <= S64; }
static inline bool is_float(Type type) { return type >= F16; }
