"""The attribute that says which phase a module is in, so that compilation can resume there."""

from mlir import ir

_ATTRIBUTE = "rabbet.phase"


def phase_of(module: ir.Module) -> str | None:
    """The phase that `module` was lowered to, or None if it is still a graph."""
    attributes = module.operation.attributes
    if _ATTRIBUTE not in attributes:
        return None
    marker = attributes[_ATTRIBUTE]
    return str(marker.value if isinstance(marker, ir.StringAttr) else marker)


def mark_phase(module: ir.Module, phase: str) -> None:
    """Record that `module` is in `phase`."""
    module.operation.attributes[_ATTRIBUTE] = ir.StringAttr.get(phase)
