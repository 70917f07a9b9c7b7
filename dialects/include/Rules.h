// The inference functions. Each holds every check of its ops, and gives their result types.

#ifndef RABBET_RULES_H
#define RABBET_RULES_H

#include "Inference.h"

namespace rabbet {

using Rule = LogicalResult(Inference &);

LogicalResult inferElementwise(Inference &op, Domain domain);
template <Domain domain> LogicalResult inferElementwiseOn(Inference &op) {
  return inferElementwise(op, domain);
}

// ComputeRules.cpp
Rule inferCompare, inferSelect, inferCast, inferBitcast;
Rule inferReduce, inferArgReduce, inferScan, inferSort, inferCompact, inferSuppress;
Rule inferSoftmax, inferNormalize;
Rule inferMatmul, inferConv, inferPool, inferAttention;
Rule inferDequantize, inferQuantize;

// MovementRules.cpp
Rule inferConstant, inferIota, inferExtent, inferBroadcast, inferReshape, inferTranspose;
Rule inferReverse, inferSlice, inferPad, inferConcat, inferGather, inferScatter;

// ControlRules.cpp
Rule inferCond, inferWhileLoop, inferNothing, inferBind, inferRequire, inferDim, inferCheckIndex;

// KernelRules.cpp
Refusal refuse(mlir::Operation *op, StringRef rule, StringRef fix);
LogicalResult checkTensors(mlir::Operation *op, mlir::TypeRange types);
LogicalResult verifyBufferOp(mlir::Operation *op);

// TileRules.cpp
LogicalResult verifyLoopOp(mlir::Operation *op);
/// The symbols that `op` binds in its body, if it is a loop over tiles.
llvm::SmallVector<StringRef, 2> loopSymbols(mlir::Operation *op);

/// Checks what depends on where `op` stands: how deep it nests, and that symbols are bound.
LogicalResult verifyPlacement(mlir::Operation *op);
LogicalResult refuseDepth(mlir::Location location, StringRef opName);

} // namespace rabbet

#endif // RABBET_RULES_H
