// The dialect's attributes and types, and the syntax of extents.

#ifndef RABBET_ATTRIBUTES_H
#define RABBET_ATTRIBUTES_H

#include "Extent.h"

#include "mlir/IR/Attributes.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"

#include "Dialect.h.inc"

namespace rabbet {
template <typename Attr> struct IsSchedule : mlir::AttributeTrait::TraitBase<Attr, IsSchedule> {};
} // namespace rabbet

#define GET_ATTRDEF_CLASSES
#include "Attributes.h.inc"
#define GET_TYPEDEF_CLASSES
#include "Types.h.inc"

namespace rabbet {

/// Parses `2 * n + 1`.
mlir::ParseResult parseExtent(mlir::AsmParser &parser, Extent &extent);
/// Parses `[batch, 384]`.
mlir::ParseResult parseShape(mlir::AsmParser &parser, Shape &shape);

/// The extents of a `#rabbet.extent` or a `#rabbet.shape`; none for anything else.
Shape extentsIn(mlir::Attribute attribute);

} // namespace rabbet

#endif // RABBET_ATTRIBUTES_H
