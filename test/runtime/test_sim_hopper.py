"""A warp-specialised pipeline: one thread feeds two warpgroups through TMA and mbarriers."""

import re

import numpy as np
import pytest
from sim_harness import Out, kernel, pointer, run

from rabbet_runtime.cuda.driver import TensorMap
from rabbet_runtime.errors import DeviceError

M, N, K = 120, 200, 312  # The boxes overhang the tensors in every direction.
TILE_M, TILE_N, STAGES = 128, 256, 2
TENSOR_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"


def wait(name, barrier, parity):
    return (
        f"{name}: mbarrier.try_wait.parity.shared.b64 %p, [{barrier}], {parity}; @!%p bra {name};"
    )


def descriptor(register, address, swizzle):
    fields = {128: 1, 64: 2, 32: 3}[swizzle] << 62 | (8 * swizzle >> 4) << 32
    return f"""bfe.u32 %x, {address}, 4, 14; cvt.u64.u32 {register}, %x;
        or.b64 {register}, {register}, {fields};"""


def pipeline(swizzle):
    """D = A @ B.T in tiles whose rows are `swizzle` bytes. Each thread stores its accumulators."""
    a_bytes, stage_bytes = TILE_M * swizzle, (TILE_M + TILE_N) * swizzle
    accumulators = ", ".join(f"%acc{i}" for i in range(TILE_N // 2))
    products = "".join(
        f"""wgmma.mma_async.sync.aligned.m64n{TILE_N}k16.f32.f16.f16 {{{accumulators}}},
            %da, %db, %keep, 1, 1, 0, 0;
        add.u64 %da, %da, 2; add.u64 %db, %db, 2; mov.pred %keep, 1;
        """
        for _ in range(swizzle // 32)
    )
    stores = "".join(f"st.global.b32 [%out+{4 * i}], %acc{i};\n" for i in range(TILE_N // 2))
    find_stage = f"""rem.u32 %x, %step, {STAGES}; mad.lo.u32 %tile, %x, {stage_bytes}, %tiles;
        mad.lo.u32 %full, %x, 16, %barriers; div.u32 %x, %step, {STAGES}; and.b32 %parity, %x, 1;"""
    advance = f"add.u32 %step, %step, 1; setp.lt.u32 %p, %step, {-(-K * 2 // swizzle)};"
    initialise = "".join(
        f"@%first mbarrier.init.shared.b64 [%barriers+{8 * i}], {1 + i % 2};\n"
        for i in range(2 * STAGES)
    )
    return f""".version 8.0
    .target sm_90a
    .address_size 64
    .extern .shared .align 1024 .b8 tiles[];
    .entry gemm(.param .align 64 .b8 a[128], .param .align 64 .b8 b[128], .param .u64 d) {{
        .reg .pred %p, %first, %keep; .reg .b64 %da, %db, %out;
        .reg .b32 %t, %x, %step, %tile, %tiles, %barriers, %full, %previous, %parity, %acc<128>;
        mov.u32 %t, %tid.x; mov.u32 %step, 0; mov.u32 %tiles, tiles;
        add.u32 %barriers, %tiles, {STAGES * stage_bytes};
        setp.eq.u32 %first, %t, 256;
        {initialise}
        bar.sync 0;
        mov.pred %keep, 0; setp.lt.u32 %p, %t, 256; @%p bra consumer;

        setmaxnreg.dec.sync.aligned.u32 40;
        @!%first ret;
        mov.u64 %da, a; cvta.param.u64 %da, %da; mov.u64 %db, b; cvta.param.u64 %db, %db;
    produce:
        {find_stage}
        xor.b32 %parity, %parity, 1;
        {wait("is_empty", "%full+8", "%parity")}
        mbarrier.arrive.expect_tx.shared.b64 _, [%full], {stage_bytes};
        mul.lo.u32 %x, %step, {swizzle // 2};
        {TENSOR_LOAD} [%tile], [%da, {{%x, 0}}], [%full];
        {TENSOR_LOAD} [%tile+{a_bytes}], [%db, {{%x, 0}}], [%full];
        {advance} @%p bra produce;
        ret;

    consumer:
        setmaxnreg.inc.sync.aligned.u32 232;
        and.b32 %x, %t, 127; setp.eq.u32 %first, %x, 0;
    consume:
        mov.b32 %previous, %full;
        {find_stage}
        {wait("is_full", "%full", "%parity")}
        add.u32 %x, %tile, {a_bytes}; {descriptor("%db", "%x", swizzle)}
        shr.u32 %x, %t, 7; mad.lo.u32 %x, %x, {64 * swizzle}, %tile;
        {descriptor("%da", "%x", swizzle)}
        wgmma.fence.sync.aligned;
        {products}
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 1;
        setp.ne.and.u32 %p, %step, 0, %first;
        @%p mbarrier.arrive.shared.b64 _, [%previous+8];
        {advance} @%p bra consume;
        wgmma.wait_group.sync.aligned 0;
        ld.param.u64 %out, [d]; mad.wide.u32 %out, %t, {TILE_N * 2}, %out;
        {stores}
        ret;
    }}"""


def from_fragments(registers):
    """The matrix whose accumulators are `registers[thread]`."""
    columns = 2 * registers.shape[1]
    # warp, row, pair of columns, group of 8 columns, upper or lower rows, column
    axes = registers.reshape(-1, 8, 4, columns // 8, 2, 2)
    return axes.transpose(0, 4, 1, 3, 2, 5).reshape(-1, columns)


def check_pipeline(ptx, swizzle):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, (rows, K)).astype(np.float16) for rows in (M, N))

    def parameters(driver, *addresses):
        maps = [
            TensorMap(address, "float16", (K, rows), (2 * K,), (swizzle // 2, box), swizzle)
            for address, rows, box in zip(addresses, (M, N), (TILE_M, TILE_N), strict=False)
        ]
        return [*map(driver.encode_tensor_map, maps), pointer(addresses[2])]

    shared = STAGES * ((TILE_M + TILE_N) * swizzle + 16)
    fragments = Out((2 * TILE_M, TILE_N // 2), "float32")
    run(ptx, a, b, fragments, block=384, shared=shared, parameters=parameters)
    d = from_fragments(fragments.array)
    expected = a.astype(np.float32) @ b.T.astype(np.float32)
    np.testing.assert_array_equal(d, np.pad(expected, [(0, TILE_M - M), (0, TILE_N - N)]))


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_pipeline(swizzle):
    check_pipeline(pipeline(swizzle), swizzle)


OVERWRITTEN = "overwritten before the wgmma that reads it"


@pytest.mark.parametrize(
    ("pattern", "replacement", "report"),
    [
        (r"is_full:.*", "", "uninitialised|read before its asynchronous copy"),
        (r"is_empty:.*", "", "written before its asynchronous copy"),
        (r"wgmma.wait_group.sync.aligned 1;", "", OVERWRITTEN),
        (r"\[%previous\+8\]", "[%full+8]", f"{OVERWRITTEN}|deadlock"),
        (r"(?<=\+8\]), 2;", ", 1;", f"{OVERWRITTEN}|written before|deadlock"),
        (r"@%p mbarrier.arrive.*", "", r"deadlock.*warps 0 to 7 at line \d+, warp 8 at line"),
        (r"xor.b32 %parity.*", "", "deadlock"),
        (r"bar.sync 0;", "", "no initialised mbarrier|race"),
        (r"\{%x, 0\}", "{3, 0}", "misaligned tensor copy"),
        (r"u32 232", "u32 240", "overdraws .* started with 168 .* asks for 72 more"),
        (r"wgmma.fence.*", r"\g<0> mov.b32 %acc5, 0;", r"needs a wgmma.fence after line \d+"),
    ],
)
def test_reports_a_broken_pipeline(pattern, replacement, report):
    edited, count = re.subn(pattern, replacement, pipeline(128))
    assert count
    with pytest.raises(DeviceError, match=report):
        check_pipeline(edited, 128)


def product(columns=8, a="%d0"):
    accumulators = ", ".join(f"%r{8 + i}" for i in range(columns // 2))
    opcode = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16"
    return f"{opcode} {{{accumulators}}}, {a}, %d0, 1, 1, 1, 0{', 0' * (a == '%d0')};\n"


FENCE = "wgmma.fence.sync.aligned;"
FINISH = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
FROM_REGISTERS = product(a="{%r4, %r5, %r6, %r7}")
UNFENCED = "needs a wgmma.fence after line"


def check_verdict(ptx, report, *buffers, **options):
    if report is None:
        run(ptx, *buffers, **options)
    else:
        with pytest.raises(DeviceError, match=report):
            run(ptx, *buffers, **options)


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (product() + product() + FINISH + product(), None),
        (product() + FINISH + "add.f32 %r8, %r8, %r8;" + FENCE + product(), None),
        (product() + FINISH + "add.f32 %r8, %r8, %r8;" + product(), UNFENCED),
        (product() + FINISH + "mov.b32 %r3, %r11;" + product(), UNFENCED),
        (product() + FINISH + FENCE + "mov.b32 %r11, 0;" + product(), UNFENCED),
        ("mov.b32 %r8, 0;" + product(), UNFENCED),
        (product() + product(16), UNFENCED),
        (product() + FENCE + product(16), None),
        ("mov.b32 %r7, 0;" + FENCE + FROM_REGISTERS + FROM_REGISTERS, None),
        ("mov.b32 %r7, 0;" + FROM_REGISTERS, UNFENCED),
        (FROM_REGISTERS + "mov.b32 %r7, 0;", "matrix A is used before its wgmma was waited for"),
        (FROM_REGISTERS + FINISH + "mov.b32 %r7, 0;", None),
    ],
)
def test_a_fence_separates_each_wgmma_from_other_uses_of_its_registers(body, report):
    prelude = """.shared .align 1024 .b8 tile[512]; mov.u32 %r0, tile; mad.lo.u32 %r1, %t, 4, %r0;
        st.shared.u32 [%r1], 0; fence.proxy.async; bar.sync 0;
        shr.u32 %r0, %r0, 4; cvt.u64.u32 %d0, %r0;"""
    ptx = kernel(prelude + FENCE + body + FINISH, buffers=0, arch="sm_90a")
    check_verdict(ptx, report, block=128, grid=2)


def registers(action, count, guard=""):
    return f"{guard} setmaxnreg.{action}.sync.aligned.u32 {count};\n"


def trade(less, more):
    """The last warpgroup gives, and the others, which run first, take."""
    return registers("dec", less, "@%p0") + registers("inc", more, "@!%p0")


@pytest.mark.parametrize(
    ("bounds", "body", "report"),
    [
        ("", trade(40, 232), None),
        ("", trade(48, 232), "overdraws"),
        ("", registers("inc", 176, "@%p0"), "overdraws"),
        (".maxnreg 128", trade(40, 168), None),
        (".maxnreg 128", trade(40, 176), "overdraws .* started with 128"),
        (".maxntid 384 .minnctapersm 2", trade(24, 104), None),
        (".maxntid 384 .minnctapersm 2", trade(24, 112), "overdraws .* started with 80"),
        ("", registers("dec", 176), "cannot decrease from 168 registers to 176"),
        ("", registers("inc", 160), "cannot increase from 168 registers to 160"),
        ("", registers("dec", 100), "not a multiple of 8"),
        ("", registers("dec", 40) + "bar.sync 0;" + registers("inc", 168), None),
        ("", registers("dec", 40) + registers("inc", 168), "must synchronise"),
        ("", "bar.sync 0;" + registers("dec", 40) + registers("dec", 24), "must synchronise"),
        ("", registers("dec", 40, "@%p1"), "same setmaxnreg, but warp 1 took none"),
        ("", registers("dec", 40, "@%p1") + registers("dec", 48, "@!%p1"), "same setmaxnreg"),
    ],
)
def test_setmaxnreg_draws_on_a_pool(bounds, body, report):
    roles = "setp.ge.u32 %p0, %t, 256; setp.lt.u32 %p1, %t, 32;"
    ptx = kernel(roles + body, buffers=0, arch="sm_90a").replace("test()", f"test() {bounds}")
    check_verdict(ptx, report, block=384, grid=2)


INIT_FENCE = "fence.mbarrier_init.release.cluster;"
NO_INIT_FENCE = "missing fence.mbarrier_init: thread 0"


@pytest.mark.parametrize(
    ("between", "copier", "space", "report"),
    [
        (f"@%p0 {INIT_FENCE} bar.sync 0;", 32, "cluster", None),
        ("@%p0 fence.proxy.async; bar.sync 0;", 32, "cluster", None),
        ("fence.acq_rel.gpu; bar.sync 0;", 32, "cluster", None),
        ("bar.sync 0;", 32, "cluster", NO_INIT_FENCE),
        ("bar.sync 0;", 1, "cluster", NO_INIT_FENCE),
        ("fence.acq_rel.cta; bar.sync 0;", 32, "cluster", NO_INIT_FENCE),
        (f"@!%p0 {INIT_FENCE} bar.sync 0;", 32, "cluster", NO_INIT_FENCE),
        (f"bar.sync 0; {INIT_FENCE}", 32, "cluster", NO_INIT_FENCE),
        ("bar.sync 0;", 32, "cta", None),
        ("bar.sync 0;", 0, "cluster", None),
    ],
)
def test_a_copy_through_the_cluster_needs_its_mbarrier_fenced(between, copier, space, report):
    body = f""".shared .align 16 .b8 tile[16]; .shared .align 8 .b64 done; .reg .pred %p;
        setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %t, {copier};
        @%p0 mbarrier.init.shared.b64 [done], 1;
        {between}
        @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [done], 16;
        @%p1 cp.async.bulk.shared::{space}.global.mbarrier::complete_tx::bytes
            [tile], [%a0], 16, [done];
        {wait("again", "done", 0)}"""
    check_verdict(kernel(body, arch="sm_90"), report, np.zeros(4, np.int32), block=64)


def canonical_offsets(rows, transposed, swizzle, leading, stride):
    """The byte offset of each [row, k] of halves, from the PTX ISA's table of layouts."""
    width = max(swizzle, 16)
    outer, inner = (leading, stride) if swizzle else (stride, leading)
    if transposed:
        modes = [(width // 2, 2), (2 * rows // width, outer), (8, width), (2, inner)]
    else:
        modes = [(8, width), (rows // 8, stride), (8, 2), (2, 16 if swizzle else leading)]
    indices = np.indices([size for size, _ in modes])
    offsets = np.tensordot([step for _, step in modes], indices, 1).reshape(rows, 16, order="F")
    return offsets ^ (offsets >> 7) % (width // 16) << 4


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_wgmma_reads_each_canonical_layout(swizzle, transposed):
    leading, stride = (2048, 1024) if swizzle else (128, 256)
    b = np.random.default_rng(0).integers(-4, 5, (128, 16)).astype(np.float16)
    image = np.zeros(8192, np.float16)
    image[canonical_offsets(128, transposed, swizzle, leading, stride) // 2] = b
    fields = [0, 128, 64, 32].index(swizzle) << 62 | stride >> 4 << 32 | leading >> 4 << 16
    copies = "".join(
        f"cp.async.cg.shared.global [%r1+{i}], [%a0+{i}], 16;" for i in range(0, 128, 16)
    )
    stores = "".join(f"st.global.b32 [%a1+{4 * i}], %acc{i};" for i in range(64))
    ptx = kernel(
        f""".shared .align 1024 .b8 tile[16384]; .reg .b32 %acc<64>;
        mov.u32 %r0, tile; mad.lo.u32 %r1, %t, 128, %r0; mad.wide.u32 %a0, %t, 128, %a0;
        {copies}
        cp.async.wait_all; fence.proxy.async; bar.sync 0;
        shr.u32 %r0, %r0, 4; cvt.u64.u32 %d0, %r0; or.b64 %d0, %d0, {fields};
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16
            {{{", ".join(f"%acc{i}" for i in range(64))}}},
            %d0, %d0, 0, -1, 1, {transposed}, {transposed};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        mad.wide.u32 %a1, %t, 256, %a1; {stores}""",
        buffers=2,
        arch="sm_90a",
    )
    _, fragments = run(ptx, image, Out((128, 64), "float32"), block=128)
    np.testing.assert_array_equal(from_fragments(fragments), -b[:64] @ b.T)


ROUND_TRIP = """.shared .align 128 .b8 tile[512]; .shared .align 8 .b64 done; .reg .pred %p;
mbarrier.init.shared.b64 [done], 1;
mbarrier.arrive.expect_tx.shared.b64 _, [done], {size};
{load}
{wait}
{store}
cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""


def round_trip(size, load, store):
    body = ROUND_TRIP.format(size=size, load=load, wait=wait("again", "done", 0), store=store)
    return kernel(body, buffers=4, arch="sm_90")


def upload_map(driver, address, tensor_map):
    encoded = np.frombuffer(driver.encode_tensor_map(tensor_map), np.uint8)
    driver.copy_to_device(address, encoded.ctypes.data, 128, 0)


def test_bulk_copies():
    ptx = round_trip(
        256,
        f"{TENSOR_LOAD.replace('.tensor.2d', '')} [tile], [%a0], 256, [done];",
        "cp.async.bulk.global.shared::cta.bulk_group [%a1], [tile+16], 240;",
    )
    x = np.arange(64, dtype=np.int32)
    np.testing.assert_array_equal(run(ptx, x, Out(60, "int32"), x, x, block=1)[1], x[4:])


def test_tensor_copies_fill_and_clip_at_the_edges():
    ptx = round_trip(
        2 * 3 * 8 * 4,
        f"{TENSOR_LOAD.replace('2d', '3d')} [tile], [%a2, {{-4, -1, 1}}], [done];",
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%a3, {0, 0, 0}], [tile];",
    )
    x = np.arange(1, 2 * 4 * 8 + 1, dtype=np.int32).reshape(2, 4, 8)

    def parameters(driver, source, destination, *maps):
        upload_map(driver, maps[0], TensorMap(source, "int32", (8, 4, 2), (32, 128), (8, 3, 2)))
        upload_map(
            driver, maps[1], TensorMap(destination, "int32", (6, 4, 2), (32, 128), (8, 3, 2))
        )
        return map(pointer, (source, destination, *maps))

    y = run(ptx, x, -x, Out(128, "uint8"), Out(128, "uint8"), block=1, parameters=parameters)[1]
    expected = -x
    expected[:, :3, :6] = 0
    expected[0, 1:3, 4:6] = x[1, :2, :2]
    np.testing.assert_array_equal(y, expected)


def test_a_tfloat32_map_rounds_as_it_loads():
    ptx = round_trip(
        16,
        f"{TENSOR_LOAD.replace('2d', '1d')} [tile], [%a2, {{0}}], [done];",
        "cp.async.bulk.global.shared::cta.bulk_group [%a1], [tile], 16;",
    )
    x = np.float32([1 + 2**-12, 1 + 3 * 2**-12, -1 - 3 * 2**-12, np.inf])

    def parameters(driver, source, destination, address, unused):
        upload_map(driver, address, TensorMap(source, "tfloat32", (4,), (), (4,)))
        return map(pointer, (source, destination, address, unused))

    y = run(ptx, x, Out(4, "float32"), Out(128, "uint8"), x, block=1, parameters=parameters)[1]
    assert y.tolist() == [1, 1 + 2**-10, -1 - 2**-10, np.inf]
