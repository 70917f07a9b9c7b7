"""What `rabbet inspect` adds for a CUDA program."""

import itertools
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rabbet
from rabbet._cli import ptxas
from rabbet._cli.main import main
from rabbet._cli.occupancy import occupancy
from rabbet_runtime import DeviceError


@pytest.fixture
def inspect(tmp_path, capsys):
    """Inspects x * 2 on [n, 256] floats. Returns each section's lines by its first word."""
    g = rabbet.Graph()
    g.output("y", g.input("x", ("n", 256)) * 2)
    (tmp_path / "m.mlir").write_text(str(g))

    def run(*flags):
        assert main(["inspect", str(tmp_path / "m.mlir"), *flags]) == 0
        sections = re.split(r"\n(?! )", capsys.readouterr().out.strip())
        return {text.split()[0]: text.splitlines()[1:] for text in sections}

    return run


def only_row(lines):
    heading, row = (re.split(r"  +", line.strip()) for line in lines)
    return dict(zip(heading, row, strict=True))


def test_a_simulated_run_counts_each_byte_once(inspect, tmp_path):
    row = only_row(inspect("--device=sim", "--shape=n=100")["Simulated"])
    assert (row["loaded"], row["stored"]) == ("102.4 kB", "102.4 kB")
    assert (row["runs"], row["sector use"], row["bank conflicts"]) == ("1", "100%", "-")
    np.savez(tmp_path / "in.npz", x=np.ones((2, 256), np.float32))
    row = only_row(inspect("--device=sim", f"--inputs={tmp_path / 'in.npz'}")["Simulated"])
    assert (row["loaded"], row["stored"]) == ("4.1 kB", "2.0 kB")  # Each thread loads sizes too.


def test_resources_need_no_run(inspect):
    sections = inspect("--arch=sm_90a")
    row = only_row(sections["Resources"])
    assert 0 < int(row["registers"]) <= 32
    assert (row["shared"], row["spills"], row["occupancy"]) == ("-", "-", "100%")
    assert "Simulated" not in sections
    assert "Resources" not in inspect("--target=cpu")


def test_a_missing_ptxas_is_explained(inspect, monkeypatch):
    monkeypatch.setattr(ptxas, "find", lambda: None)
    assert "pip install nvidia-cuda-nvcc" in inspect("--target=cuda")["Resources"][0]


def test_reads_spills_and_shared_memory_for_each_kernel():
    loads = "".join(f"ld.volatile.global.u32 %r{i}, [%a+{4 * i}];" for i in range(64))
    stores = "".join(f"st.volatile.global.u32 [%a], %r{i};" for i in range(64))
    start = ".reg .b32 %r<64>; .reg .b64 %a; ld.param.u64 %a, [p];"
    ptx = f""".version 7.0
        .target sm_80
        .address_size 64
        .entry tight(.param .u64 p) .maxnreg 24 {{ {start} {loads} {stores} ret; }}
        .entry roomy(.param .u64 p) {{ .shared .u32 tile[100]; {start} {loads}
            st.volatile.shared.u32 [tile], %r0; {stores} ret; }}"""
    kernels = ptxas.assemble(ptx, "sm_80").kernels
    tight, roomy = kernels["tight"], kernels["roomy"]
    assert (tight.registers, tight.shared_bytes) == (24, 0)
    assert tight.spill_bytes >= 4 * (64 - 24)
    assert roomy.registers > 64
    assert (roomy.shared_bytes, roomy.spill_bytes) == (400, 0)
    with pytest.raises(DeviceError, match="refused"):
        ptxas.assemble(ptx.replace("ret;", "bogus;"), "sm_80")


CALCULATOR = """
#include <cstdio>
#include "cuda_occupancy.h"
int main() {
  cudaOccDeviceProp p; cudaOccFuncAttributes f; cudaOccDeviceState state; cudaOccResult result;
  p.maxThreadsPerBlock = f.maxThreadsPerBlock = 1024;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.warpSize = 32; p.numSms = 1; p.sharedMemPerBlock = 48 * 1024;
  f.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  int threads; size_t shared;
  while (scanf("%d %d %d %zu %d %d %zu", &p.computeMajor, &p.computeMinor,
      &p.maxThreadsPerMultiprocessor, &p.sharedMemPerMultiprocessor, &threads, &f.numRegs,
      &shared) == 7) {
    p.reservedSharedMemPerBlock = p.computeMajor >= 8 ? 1024 : 0;
    p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor - p.reservedSharedMemPerBlock;
    f.maxDynamicSharedSizeBytes = p.sharedMemPerBlockOptin;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &p, &f, &state, threads, shared)) return 1;
    printf("%d\\n", result.activeBlocksPerMultiprocessor);
  }
}"""
# Threads and KiB of shared memory on one processor, from the CUDA programming guide.
CHIPS = {75: (1024, 64), 80: (2048, 164), 86: (1536, 100), 89: (1536, 100), 90: (2048, 228)}
CHIPS |= {100: (2048, 228), 120: (1536, 100)}


def test_occupancy_agrees_with_nvidias_calculator(tmp_path):
    headers = Path(ptxas.find()).parents[1] / "include"
    (tmp_path / "main.cpp").write_text(CALCULATOR)
    subprocess.run(["c++", f"-I{headers}", "main.cpp"], cwd=tmp_path, check=True)
    uses = [(32, 96, 256, 384), (16, 33, 72, 168, 255), (0, 100, 9000, 33000, 65536)]
    cases = list(itertools.product(CHIPS, *uses))
    rows = [(*divmod(n, 10), CHIPS[n][0], CHIPS[n][1] * 1024, *use) for n, *use in cases]
    text = "\n".join(" ".join(map(str, row)) for row in rows)
    expected = subprocess.check_output([tmp_path / "a.out"], input=text, text=True).split()
    assert [occupancy(f"sm_{n}", *use).blocks for n, *use in cases] == list(map(int, expected))
