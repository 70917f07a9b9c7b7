// The folders: identities that need no new op, but for a small constant.

#ifndef RABBET_FOLDERS_H
#define RABBET_FOLDERS_H

#include "mlir/IR/OpDefinition.h"

namespace rabbet {

/// Gives what stands for the op's result, the result itself if it changed the op in place, or null.
using Folder = mlir::OpFoldResult(mlir::Operation *);

Folder foldConstant, foldExtent;
Folder foldInvolution, foldBinary, foldSelect, foldCast;
Folder foldIdentity, foldBroadcast, foldReshape, foldTranspose, foldReverse, foldSlice, foldPad;

} // namespace rabbet

#endif // RABBET_FOLDERS_H
