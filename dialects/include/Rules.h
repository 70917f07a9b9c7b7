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
Rule inferReduce, inferArgReduce, inferScan, inferSort, inferSoftmax, inferNormalize;
Rule inferMatmul, inferConv, inferPool, inferAttention;
Rule inferDequantize, inferQuantize;

// MovementRules.cpp
Rule inferConstant, inferIota, inferExtent, inferBroadcast, inferReshape, inferTranspose;
Rule inferReverse, inferSlice, inferPad, inferConcat, inferGather, inferScatter;

// ControlRules.cpp
Rule inferCond, inferWhileLoop, inferNothing, inferBind, inferRequire, inferDim, inferCheckIndex;

// KernelRules.cpp
LogicalResult verifyBufferOp(mlir::Operation *op);

/// Checks what depends on where `op` stands: how deep it nests, and that symbols are bound.
LogicalResult verifyPlacement(mlir::Operation *op);
LogicalResult refuseDepth(mlir::Location location, StringRef opName);

} // namespace rabbet

#endif // RABBET_RULES_H
