"""The rewrite patterns from the rabbet dialect to linalg on tensors."""

from rabbet_lowering.linalg.convert import ConvertToLinalg

__all__ = ["ConvertToLinalg"]
