"""The faults that the simulator reports, the programs that it must not blame, and its counters."""

import numpy as np
import pytest
from sim_harness import Out, kernel, run

from rabbet_runtime.errors import DeviceError
from rabbet_runtime.sim import SimulatedDriver

# %r1 is the thread's word of shared memory, %r2 its neighbour's, and %r3 that of a thread in the
# other warp. %p0 says that it is in warp 0, and %p1 that it is thread 0.
PRELUDE = """.shared .align 16 .b8 tile[8192]; .local .align 4 .b8 stack[8];
mov.u32 %r0, tile; mad.lo.u32 %r1, %t, 4, %r0; xor.b32 %r2, %r1, 4; xor.b32 %r3, %r1, 128;
setp.lt.u32 %p0, %t, 32; setp.eq.u32 %p1, %t, 0; mad.wide.u32 %d0, %t, 4, %a0;
"""
STORE = "st.shared.u32 [%r1], %t;"
LOAD_NEIGHBOUR, LOAD_OTHER = "ld.shared.u32 %r4, [%r2];", "ld.shared.u32 %r4, [%r3];"
FILL = STORE + "bar.sync 0;"
COPY = "cp.async.ca.shared.global [%r1], [%d0], 4;"
WAIT = "{ again: mbarrier.test_wait.parity.shared.b64 %p2, [%r0+512], 0; @!%p2 bra again; }"
INIT = "@%p1 mbarrier.init.shared.b64 [%r0+512], 64;"
ARRIVE = "mbarrier.arrive.shared.b64 _, [%r0+512];"


def simulate(body, *, grid=1, block=64, **options):
    driver = SimulatedDriver(branch_limit=100_000)
    buffers = np.zeros(1024, np.int32), Out(64, np.int32)
    run(
        kernel(PRELUDE + body, buffers=2),
        *buffers,
        grid=grid,
        block=block,
        driver=driver,
        **options,
    )
    return driver.launches[-1]


FAULTS = {
    "ld.global.u32 %r4, [%a0+4096];": "out-of-bounds global load of 4 bytes at offset 4096",
    "ld.global.u32 %r4, [%a0+-4];": "out-of-bounds global load of 4 bytes at offset -4",
    "mov.u64 %d1, 0; st.global.u32 [%d1], 0;": "global store .* in no allocation",
    "cvt.u64.u32 %d1, %r0; st.u32 [%d1], 0;": "global store .* in no allocation",
    "st.shared.u32 [%r0+8192], 0;": "out-of-bounds shared store",
    "ld.shared.u32 %r4, [%r0+-4];": "out-of-bounds shared load",
    "st.local.u32 [stack+8], 0;": "out-of-bounds local",
    "ld.param.u32 %r4, [p1+8];": "out-of-bounds load .* parameters",
    "ld.global.v2.u32 {%r4, %r5}, [%d0];": r"thread \(1, 0, 0\): misaligned",
    "ld.global.u32 %r4, [%a1];": "uninitialised global read",
    "st.global.u8 [%a1], 0; ld.global.u16 %h0, [%a1];": "uninitialised global read",
    "st.shared.u8 [%r1], 0; ld.shared.u16 %h0, [%r1];": "uninitialised shared read",
    STORE + LOAD_NEIGHBOUR: "race: offset 4 is read here and written at line .* by thread 1",
    FILL + "@%p0 st.shared.u32 [%r1], 7;" + LOAD_OTHER: "race: .* read here and written",
    FILL + LOAD_OTHER + "@!%p0 st.shared.u32 [%r1], 7;": "race: .* written here and read",
    FILL + LOAD_NEIGHBOUR + STORE: "written here and read .* by thread 1, with no bar.warp.sync",
    FILL + "ld.shared.u8 %r4, [%r2+3]; ld.shared.u32 %r4, [%r1];" + STORE: "no bar.warp.sync",
    FILL + LOAD_NEIGHBOUR + COPY: "no bar.warp.sync",
    STORE + "shfl.sync.idx.b32 %r4, %t, 0, 31, -1;" + LOAD_NEIGHBOUR: "no bar.warp.sync",
    STORE + "@%p1 bar.warp.sync 1;" + LOAD_NEIGHBOUR: "no bar.warp.sync",
    COPY + "cp.async.wait_all;" + LOAD_NEIGHBOUR: "no bar.warp.sync",
    COPY + "bar.warp.sync -1; cp.async.wait_all;" + LOAD_NEIGHBOUR: "no bar.warp.sync",
    # The phase ends one arrival early, and so without the last thread's store.
    INIT.replace("64;", "63;") + "bar.sync 0;" + STORE + ARRIVE + WAIT + LOAD_OTHER: "race",
    "st.shared.u32 [%r0], %t;": "race: .* written here and written",
    FILL + "red.shared.add.u32 [%r0], 1; ld.shared.u32 %r4, [%r0];": "race",
    FILL + "@!%p0 bra sync; bar.arrive 1, 64; st.shared.u32 [%r1], 7; ret;"
    "sync: bar.sync 1, 64;" + LOAD_OTHER: "race",
    "st.global.u32 [%d0], %b;": r"block \(1, 0, 0\).* another block .* writes a different value",
    "ld.global.u32 %r4, [%d0]; st.global.u32 [%d0], 0;": "another block .* which is read here",
    "st.global.u32 [%d0], 0; ld.global.u32 %r4, [%a0];": "another warp .* which is read here",
    "shr.u32 %r4, %t, 5; st.global.u32 [%a0], %r4;": "another warp .* writes a different value",
    "st.global.u32 [%d0], 0; ld.global.nc.u32 %r4, [%d0];": "non-coherent",
    COPY + "ld.shared.u32 %r4, [%r1];": "read before its asynchronous copy",
    COPY + STORE: "written before its asynchronous copy",
    COPY + "bar.sync 0; cp.async.wait_all;" + LOAD_OTHER: "read before its asynchronous copy",
    INIT + "mbarrier.arrive.shared.b64 _, [%r0+512];": "race",
    INIT + "bar.sync 0; @%p0 mbarrier.arrive.shared.b64 _, [%r0+512];" + WAIT: "deadlock",
    "@%p0 bar.sync 0;\n@!%p0 bar.sync 1;": r"deadlock.*warp 0 at line \d+, warp 1 at line \d+",
    "@%p1 bra alone; bar.sync 0; ret; alone: bar.sync 1;": r"deadlock.*warp 0 \(diverged\)",
    "@%p1 bar.sync 0;": "skips an instruction",
    "shfl.sync.idx.b32 %r4, %t, 0, 31, 1;": "not in its member mask",
    "bar.sync 16;": "no barrier 16",
    "bar.sync 1, 48;": "multiple of 32",
    "again: bra again;": "loops for ever",
    "table: .branchtargets only; brx.idx %t, table; only:": "index 1 is outside",
    "@%p1 trap;": "executed a trap",
}


@pytest.mark.parametrize(
    ("load", "words", "is_fault"), [("nc.v4", 3, False), ("nc.v4", 2, True), ("v4", 3, True)]
)
def test_only_a_widened_load_may_overhang_its_allocation(load, words, is_fault):
    body = f"ld.global.{load}.u32 {{%r0, %r1, %r2, %r3}}, [%a0];"
    body += "st.global.v2.u32 [%a1], {%r2, %r3};"
    arguments = kernel(body, buffers=2), np.arange(words, dtype=np.int32), Out(2, np.int32)
    if is_fault:
        with pytest.raises(DeviceError, match="out-of-bounds global load"):
            run(*arguments, block=1)
    else:
        assert run(*arguments, block=1)[1].tolist() == [2, -1]


@pytest.mark.parametrize("body", FAULTS)
def test_reports(body):
    with pytest.raises(DeviceError, match=FAULTS[body]):
        simulate(body, grid=2)


@pytest.mark.parametrize(
    "body",
    [
        FILL + LOAD_OTHER + "bar.sync 0;" + STORE,
        STORE + "bar.warp.sync -1;" + LOAD_NEIGHBOUR,
        FILL + LOAD_NEIGHBOUR + "bar.warp.sync -1;" + STORE,
        COPY + "cp.async.wait_all; bar.warp.sync -1;" + LOAD_NEIGHBOUR,
        # Each thread updates a byte of its own, beside the others'.
        FILL + "add.u32 %r4, %r0, %t; ld.shared.u8 %r5, [%r4]; st.shared.u8 [%r4], %t;",
        # Half a warp keeps to itself.
        FILL + "setp.ge.u32 %p2, %t, 16; @%p2 ret; ld.shared.u32 %r4, [%r0];"
        "bar.warp.sync 0xffff;" + STORE,
        # One thread hands a value to the rest of its warp.
        INIT.replace("64;", "1;")
        + f"bar.sync 0; @%p1 {STORE} @%p1 {ARRIVE} {WAIT} ld.shared.u32 %r4, [%r0];",
        "st.shared.u32 [%r0], 7; bar.sync 0; ld.shared.u32 %r4, [%r0];",
        "@%p0 st.shared.u32 [%r0], 7; @%p0 ld.shared.u32 %r4, [%r0];",
        # The two warps own alternate bytes.
        "and.b32 %r4, %t, 31; shr.u32 %r5, %t, 5; mad.lo.u32 %r4, %r4, 2, %r5;"
        "add.u32 %r4, %r4, %r0; st.shared.u8 [%r4], %t; ld.shared.u8 %r5, [%r4];",
        "cvt.u64.u32 %d1, %b; add.u64 %d1, %d1, %d0; st.global.u8 [%d1], %b;",
        "st.global.u32 [%a1], 1;",
        "mad.wide.u32 %d1, %b, 4, %a1; @%p1 st.global.u32 [%d1], 1; bar.sync 0;"
        "ld.global.u32 %r4, [%d1];",
        STORE + "@%p0 ret; bar.sync 0;" + LOAD_OTHER,
        STORE + "@%p0 bar.arrive 1, 64; @%p0 ret; bar.sync 1, 64;" + LOAD_OTHER,
        COPY + "cp.async.wait_all; bar.sync 0;" + LOAD_OTHER,
        INIT
        + "bar.sync 0;"
        + STORE
        + "mbarrier.arrive.shared.b64 _, [%r0+512];"
        + WAIT
        + LOAD_OTHER,
        INIT
        + "bar.sync 0;"
        + COPY
        + "cp.async.mbarrier.arrive.noinc.shared.b64 [%r0+512];"
        + WAIT
        + LOAD_OTHER,
        "cp.async.ca.shared.global [%r1], [%d0+8192], 4, 0;",
        "setp.eq.u32 %p2, 0, 0; cp.async.ca.shared.global [%r1], [%d0+8192], 4, %p2;",
        # A block that has counted the others in may read what they wrote.
        "mad.wide.u32 %d1, %b, 4, %a1; st.global.u32 [%d1], 1; membar.gl;"
        "atom.global.add.u32 %r4, [%a0], 1; ld.global.u32 %r4, [%a1];",
    ],
)
def test_accepts(body):
    simulate(body, grid=2)


@pytest.mark.parametrize(
    ("type_", "stride", "wavefronts", "ideal"),
    [
        ("u32", 4, 1, 1),
        ("u32", 0, 1, 1),
        ("u32", 8, 2, 1),
        ("u32", 128, 32, 1),
        ("u32", 132, 1, 1),
        ("u8", 1, 1, 1),
        ("u64", 8, 2, 2),
        ("u64", 16, 4, 2),
        ("v4.u32", 16, 4, 4),
        ("v4.u32", 128, 32, 4),
    ],
)
def test_counts_bank_conflicts(type_, stride, wavefronts, ideal):
    value = "{0, 0, 0, 0}" if type_[0] == "v" else "0"
    body = f"mad.lo.u32 %r4, %t, {stride}, %r0; st.shared.{type_} [%r4], {value};"
    total = simulate(body, block=32).total
    assert (total.wavefronts, total.ideal_wavefronts) == (wavefronts, ideal)


@pytest.mark.parametrize(
    ("stride", "offset", "sectors", "used"),
    [
        (4, 0, 4, 128),
        (4, 4, 5, 128),
        (8, 0, 8, 128),
        (64, 0, 32, 128),
        (0, 0, 1, 4),
        (-4, 124, 4, 128),
    ],
)
def test_counts_sectors(stride, offset, sectors, used):
    body = f"mad.wide.s32 %d1, %t, {stride}, %a0; ld.global.u32 %r4, [%d1+{offset}];"
    total = simulate(body, block=32).total
    assert (total.global_load_bytes, total.sectors, total.sector_bytes_used) == (128, sectors, used)


def test_counts_by_line_and_for_the_main_loop():
    body = """mov.u32 %r5, 0;
    step: ld.global.u32 %r4, [%d0];
    fma.rn.f32 %r6, %r4, %r4, %r6;
    add.u32 %r5, %r5, 1; setp.lt.u32 %p2, %r5, 10; @%p2 bra step;
    st.global.u32 [%d0], %r6;"""
    launch = simulate(body)
    lines = kernel(PRELUDE + body, buffers=2).splitlines()
    fma = launch.lines[next(n for n, text in enumerate(lines, 1) if "fma" in text)]
    assert (fma.instructions, fma.multiply_adds, fma.global_load_bytes) == (20, 640, 0)
    assert (launch.main_loop.global_load_bytes, launch.main_loop.global_store_bytes) == (2560, 0)
    assert launch.total.global_store_bytes == 256
    assert simulate("").main_loop is None
