// The one syntax that all operations share.

#ifndef RABBET_ASSEMBLY_H
#define RABBET_ASSEMBLY_H

#include "Inference.h"

#include "mlir/IR/OpImplementation.h"

namespace rabbet {

/// Checks an op's attributes and operands, and fills in the results.
using OpChecker = LogicalResult (*)(Inference &);

mlir::ParseResult parseOp(mlir::OpAsmParser &parser, mlir::OperationState &state, OpChecker check);
void printOp(mlir::OpAsmPrinter &printer, mlir::Operation *op);

} // namespace rabbet

#endif // RABBET_ASSEMBLY_H
