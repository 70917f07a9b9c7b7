"""Attention as one kernel."""

from __future__ import annotations

from rabbet_lowering.gpu.attention_by_rows import AttentionByRows
from rabbet_lowering.gpu.block import Block


def choose_attention(block: Block) -> AttentionByRows:
    return AttentionByRows()
