"""Faults to plant in PTX, one at a time. Nearly all are edits of one instruction."""

import random
import re

SAMPLES = 3  # of each kind of edit that fits many instructions

ORDERINGS = (
    *("bar.sync", "bar.warp.sync", "fence.mbarrier_init", "fence.proxy.async"),
    *("cp.async.commit_group", "cp.async.wait_group", "cp.async.mbarrier.arrive"),
    *("mbarrier.arrive", "wgmma.fence", "wgmma.commit_group", "wgmma.wait_group", "setmaxnreg.dec"),
    "bar.arrive",
)


def instruction(opcode):
    return rf"(?<![\w.]){re.escape(opcode)}\b[^;]*;"


def plus(amount):
    """Add to the number that is the pattern's second group."""
    return lambda match: f"{match[1]}{int(match[2]) + amount}"


def shifted(match):
    return f"{match[1]}+{int(match[2] or 0) + 16}]"


def with_operand(operation, number):
    """Pass the register that is the pattern's second group through an instruction."""
    return rf"{{ .reg .b32 changed; {operation} changed, \2, {number}; \1changed; }}"


def skip_over(opcode):
    """A branch around some straight code that has an `opcode`."""
    return rf"@(%p\d+) bra\s+(\$\w+);(?=[^$]*?\s{re.escape(opcode)})"


# Faults of synchronisation, each planted wherever it fits.
SYNCHRONISATION = {
    **{f"drop {opcode}": (instruction(opcode), "") for opcode in ORDERINGS},
    "wait for one group less": (r"(wait_group\S*\s+)(\d+)", plus(1)),
    "do not wait for the mbarrier": (r"mbarrier\.try_wait\S+\s+(%p\d+),[^;]*;", r"mov.pred \1, 1;"),
    "wait for the other phase": (
        r"(mbarrier\.try_wait[^;]*, )(%r\d+);",
        with_operand("xor.b32", 1),
    ),
    "expect fewer bytes": (
        r"(mbarrier\.arrive\.expect_tx[^;]*, )(%r\d+);",
        with_operand("shr.u32", 1),
    ),
    "expect more bytes": (
        r"(mbarrier\.arrive\.expect_tx[^;]*, )(%r\d+);",
        with_operand("add.u32", 16),
    ),
    "let every lane arrive": (skip_over("mbarrier.arrive.shared"), ""),
    "do not count the copies' arrival": (r"\.noinc", ""),
    "ask for more registers": (r"(setmaxnreg\.inc\S+\s+)(\d+)", plus(8)),
    "give up fewer registers": (r"(setmaxnreg\.dec\S+\s+)(\d+)", plus(8)),
    "move the fence past the barrier": (
        r"(fence\.mbarrier_init[^;]*;)(.*?bar\.sync[^;]*;)",
        r"\2\1",
    ),
    "write an accumulator after the fence": (
        r"(wgmma\.fence[^;]*;)(?=.*?mma_async\S+ \{(%r\d+))",
        r"\1 mov.b32 \2, \2;",
    ),
    "sync one warp only": (instruction("bar.sync"), "bar.warp.sync -1;"),
    "shuffle in place of bar.warp.sync": (
        instruction("bar.warp.sync"),
        "{ .reg .b32 unused; shfl.sync.idx.b32 unused, 0, 0, 31, -1; }",
    ),
}

# These are planted at a few places. Those that only move data may show as a wrong result.
SAMPLED = {
    "drop mbarrier.init": (instruction("mbarrier.init"), ""),
    "count one more arrival": (r"(mbarrier\.init[^;]*, )(%r\d+);", with_operand("add.u32", 1)),
    "count one arrival less": (r"(mbarrier\.init[^;]*, )(%r\d+);", with_operand("sub.u32", 1)),
    "drop a tensor copy": (instruction("cp.async.bulk.tensor"), ""),
    "drop a copy": (r"cp\.async\.c[ag]\.[^;]*;", ""),
    "drop st.shared": (instruction("st.shared"), ""),
    "shift st.shared": (r"(st\.shared\S*\s+\[[%\w]+)(\+\d+)?\]", shifted),
    "shift ld.shared": (r"(ld(?:matrix\S*)?\.shared[^;]*\[[%\w]+)(\+\d+)?\]", shifted),
    "shift st.global": (r"(st\.global\S*\s+\[[%\w]+)(\+\d+)?\]", shifted),
    "store past the edge": (skip_over("st.global"), ""),
    "invert the guard of a store": (skip_over("st.global"), r"@!\1 bra \2;"),
}

# One copy that reads on past an edge meets the other operand's zeros, so these all change at once.
ZERO_FILLING = r"(cp\.async\.c[ag]\.[^;]*\], \d+), %r\d+;"


def mutants(ptx):
    """(kind of edit, which of its places, edited PTX)"""
    for kind, (pattern, replacement) in (SYNCHRONISATION | SAMPLED).items():
        places = list(enumerate(re.finditer(pattern, ptx, re.DOTALL), 1))
        if kind in SAMPLED:
            places = random.Random(kind).sample(places, min(SAMPLES, len(places)))
        for number, match in places:
            text = replacement(match) if callable(replacement) else match.expand(replacement)
            yield kind, number, ptx[: match.start()] + text + ptx[match.end() :]
    edited, count = re.subn(ZERO_FILLING, r"\1;", ptx)
    if count:
        yield "copy past the edges", 1, edited
