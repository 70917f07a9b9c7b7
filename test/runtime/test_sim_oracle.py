"""The simulator against kernels from Triton and nvcc, whole and with a wait taken out."""

import re

import pytest
from sim_harness import ORACLE, check_oracle, oracle_ptx, oracle_spec

from rabbet_runtime.errors import DeviceError
from rabbet_runtime.sim import SimulatedDriver

NAMES = sorted(path.stem for path in ORACLE.glob("*.ptx"))


@pytest.mark.parametrize("name", [name for name in NAMES if "expect" in oracle_spec(name)])
def test_matches_numpy(name):
    check_oracle(name)


@pytest.mark.parametrize("name", [name for name in NAMES if "fault" in oracle_spec(name)])
def test_reports_the_fault(name):
    with pytest.raises(DeviceError, match=oracle_spec(name)["fault"]):
        check_oracle(name)


def test_a_fault_names_kernel_thread_and_line():
    with pytest.raises(DeviceError) as raised:
        check_oracle("bad_oob_store")
    lines = oracle_ptx("bad_oob_store").splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "st.global" in text)
    message = str(raised.value)
    assert "kernel bad_oob_store, block (0, 0, 0), thread (100, 0, 0)" in message
    assert "4 bytes at offset 400 of an allocation of 400 bytes" in message
    assert f"PTX line {line}: st.global.f32" in message


COPY = "read before its asynchronous copy .* was waited for"
EDITS = [
    ("matmul_fp16_sm80", r"cp.async.wait_group\s+2;", "", COPY),
    ("matmul_fp16_sm80", r"cp.async.wait_group\s+2;", "cp.async.wait_group 3;", COPY),
    ("matmul_fp16_sm80", r"cp.async.commit_group;", "", COPY),
    ("matmul_fp16_sm80", r"bar.sync\s+0;", "", f"{COPY}|race"),
    ("matmul_fp16_sm90", r"cp.async.wait_group\s+2;", "", COPY),
    ("matmul_fp16_sm90", r"fence.proxy.*", "", "missing proxy fence"),
    ("matmul_fp16_sm90", r"wgmma.fence.*", "", "needs a wgmma.fence"),
    ("matmul_fp16_sm90", r"wgmma.wait_group.* 1;", "", "overwritten before the wgmma that reads"),
    ("attention_sm90", r"wgmma.wait_group.* 0;", "", "accumulator is used before its wgmma"),
    ("matmul_tma_sm90", r"wgmma.wait_group.* 0;", "", "accumulator is used before its wgmma"),
    ("matmul_tma_sm90", r"wgmma.wait_group.* 1;", "", "overwritten before the wgmma that reads"),
    ("matmul_tma_sm90", r"mbarrier.try_wait.*\s+@!complete.*", "", COPY),
    ("matmul_tma_sm90", r"fence.proxy.*", "", "missing proxy fence"),
    ("matmul_tma_sm90", r"cp.async.bulk.wait_group.*", "", "before its bulk copy .* waited for"),
    ("matmul_tma_sm90", r"@%p4 mbarrier.arrive.*", "", r"deadlock.*warps 0 to 3 at line \d+"),
    ("matmul_tma_sm90", r"\[%r5\], 8192", "[%r5], 8208", "deadlock"),
    ("matmul_tma_sm90", r"\[%r5\], 8192", "[%r5], 4096", COPY),
    ("matmul_tma_sm90", r"@%p2 mbarrier.init.*", "", "no initialised mbarrier"),
]


@pytest.mark.parametrize(("name", "pattern", "replacement", "report"), EDITS)
def test_reports_a_broken_pipeline(name, pattern, replacement, report):
    edited, count = re.subn(pattern, replacement, oracle_ptx(name))
    assert count
    with pytest.raises(DeviceError, match=report):
        check_oracle(name, edited)


@pytest.mark.parametrize("name", ["matmul_fp16_sm80", "matmul_fp16_sm90", "matmul_tma_sm90"])
def test_counts_a_tiled_matmul(name):
    driver = SimulatedDriver("sm_90")
    check_oracle(name, driver=driver)
    (launch,) = driver.launches
    assert launch.total.multiply_adds == launch.main_loop.multiply_adds == 128**3
    # Each of the four blocks reads a 64 x 128 panel of both operands.
    assert launch.total.global_load_bytes == 4 * 2 * 64 * 128 * 2
    assert launch.main_loop.global_store_bytes == 0
    assert launch.main_loop.conflict_factor == 1
    assert launch.total.sector_efficiency == 1
