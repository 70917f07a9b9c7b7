"""PyTorch operators of one's own, for `torch.compile(model, backend="rabbet")`.

    @rabbet.torch.converter("acme::scale")
    def _(x, factor):
        return x * factor

Importing this imports PyTorch.
"""

from rabbet._from_torch.user_converters import converter

__all__ = ["converter"]
