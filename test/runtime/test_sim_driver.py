"""What the simulated driver refuses, and when it runs the work that it is given."""

import ctypes
import ctypes.util
import platform

import numpy as np
import pytest
from sim_harness import Out, kernel, oracle_ptx, pointer, run

from rabbet_runtime.cuda.driver import TensorMap
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.sim import SimulatedDriver
from rabbet_runtime.sim.core import find_operation
from rabbet_runtime.sim.instructions import RULES

ONE = (1, 1, 1)
STORE = kernel("st.global.u32 [%a0], 7;")
LOAD = kernel("ld.global.u32 %r0, [%a0];")


@pytest.fixture
def driver():
    driver = SimulatedDriver("sm_90")
    with driver.current():
        yield driver


def launch(driver, ptx, address, stream=0):
    function = driver.get_function(driver.load_module(ptx), "test")
    driver.launch(function, ONE, ONE, 0, [pointer(address)], stream)


def pinned_word(driver):
    return ctypes.c_int32.from_address(driver.allocate_pinned(4))


REFUSED = {
    "frob.u32 %r0, %r1;": "unknown instruction 'frob.u32'",
    "add.rq.f32 %r0, %r1, %r2;": "unknown instruction",
    "mul.wide.u64 %d0, %d1, %d2;": "unknown instruction",
    "add.u32 %r0, %r1;": "wrong operands",
    "ld.global.v4.u32 {%r0, %r1}, [%a0];": "wrong operands",
    "add.u32 %r64, %r1, %r2;": "'%r64' is neither a declared name",
    "bra nowhere;": "'nowhere' is neither",
    "bra %r0;": "must name a label",
    "elect.sync _|%p0, -1;": "needs .target sm_90",
    "call missing;": "no device function missing",
    ".frob 3;": "unknown directive",
    ".shared .b8 big[49153]; mov.u32 %r0, big;": "49153 bytes of .shared",
    "{": "ends inside a function",
    "{" * 100 + "}" * 100: "nest more than",
}


@pytest.mark.parametrize("body", REFUSED)
def test_refuses_bad_ptx(driver, body):
    with pytest.raises(DeviceError, match=REFUSED[body]):
        driver.load_module(kernel(body))


def test_a_refusal_quotes_its_line(driver):
    with pytest.raises(DeviceError, match="PTX line 11: frob;"):
        driver.load_module(kernel("/* two\nlines */ // and a comment\nfrob;"))


def test_refuses_recursion(driver):
    with pytest.raises(DeviceError, match="recursive"):
        driver.load_module(kernel("call f;", top=".func f() { call f; ret; }"))


def test_damaged_ptx_gives_only_device_errors(driver):
    rng, ptx = np.random.default_rng(0), oracle_ptx("softmax_sm90")
    refused = 0
    for start, length in zip(rng.integers(0, len(ptx), 300), rng.integers(1, 9, 300), strict=True):
        try:
            driver.unload_module(driver.load_module(ptx[:start] + ptx[start + length :]))
        except DeviceError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("target", "device", "runs"),
    [
        ("sm_75", "sm_90", True),
        ("sm_90", "sm_80", False),
        ("sm_90a", "sm_90", True),
        ("sm_90a", "sm_100", False),
        ("sm_100f", "sm_103", True),
        ("sm_100f", "sm_120", False),
    ],
)
def test_architectures(target, device, runs):
    ptx = STORE.replace("sm_80", target)
    if runs:
        assert run(ptx, Out(1, "int32"), driver=SimulatedDriver(device))[0] == 7
    else:
        with pytest.raises(DeviceError, match=f"PTX for {target} does not run"):
            run(ptx, Out(1, "int32"), driver=SimulatedDriver(device))


def test_refuses_an_unknown_architecture():
    with pytest.raises(DeviceError, match="choose one of sm_75"):
        SimulatedDriver("sm_61")


@pytest.mark.parametrize(("arch", "kib"), [("sm_75", 64), ("sm_80", 163), ("sm_90", 227)])
def test_shared_memory_reaches_the_architectures_limit(arch, kib):
    body = f"st.shared.u8 [dynamic+{kib * 1024 - 1}], 0;"
    ptx = kernel(body, arch=arch, top=".extern .shared .align 16 .b8 dynamic[];")
    run(ptx, Out(1, "int32"), shared=kib * 1024)
    with pytest.raises(DeviceError, match="that a block can have"):
        run(ptx, Out(1, "int32"), shared=kib * 1024 + 1)


@pytest.mark.parametrize(
    ("directive", "reason"),
    [
        (".maxntid 16, 1, 1", "more than 16 threads"),
        (".reqntid 64", r"requires a block of \(64, 1, 1\)"),
        (".reqnctapercluster 2", "clusters"),
    ],
)
def test_honours_a_kernels_directives(directive, reason):
    with pytest.raises(DeviceError, match=reason):
        run(STORE.replace("p0)", f"p0) {directive}"), Out(1, "int32"))


def test_checks_the_sizes_of_parameters():
    with pytest.raises(DeviceError, match=r"parameters of \[8\] bytes, not \[4\]"):
        run(STORE, Out(1, "int32"), parameters=lambda driver, address: [bytes(4)])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"address": 8}, "address"),
        ({"dims": (64, 0)}, "dims"),
        ({"strides": (136,)}, "strides"),
        ({"box": (64, 257)}, "sides"),
        ({"box": (4, 8)}, "multiple of 16 bytes"),
        ({"swizzle": 64}, "fit in the swizzle"),
    ],
)
def test_checks_tensor_maps(driver, changes, reason):
    valid = {"address": 16, "dtype": "float16", "dims": (64, 8), "strides": (128,), "box": (64, 8)}
    driver.encode_tensor_map(TensorMap(**valid))
    with pytest.raises(DeviceError, match=f"invalid tensor map: [^,]*{reason}"):
        driver.encode_tensor_map(TensorMap(**valid | changes))


def test_results_arrive_only_with_synchronize(driver):
    word, address = pinned_word(driver), driver.allocate(4)
    launch(driver, STORE, address)
    driver.copy_to_host(ctypes.addressof(word), address, 4, 0)
    assert (word.value, len(driver.launches)) == (0, 0)
    driver.synchronize(0)
    assert (word.value, len(driver.launches)) == (7, 1)


def test_a_fault_drops_queued_work_and_leaves_the_device_usable(driver):
    address = driver.allocate(4)
    launch(driver, LOAD, address)
    launch(driver, STORE, address)
    with pytest.raises(DeviceError, match="uninitialised"):
        driver.synchronize(0)
    assert not driver.launches
    assert run(STORE, Out(1, "int32"), driver=driver)[0] == 7


@pytest.mark.parametrize("offset", [0, 4])
def test_copies_carry_initialisation_along(driver, offset):
    source, destination = driver.allocate(64), driver.allocate(64)
    driver.memset(source, 0, 20, 0)
    driver.memset(destination, 0, 64, 0)
    driver.copy_on_device(destination + offset, source, 48, 0)
    launch(driver, LOAD, destination + offset + 16)
    driver.synchronize(0)
    launch(driver, LOAD, destination + offset + 20)
    with pytest.raises(DeviceError, match="uninitialised"):
        driver.synchronize(0)


def test_checks_addresses(driver):
    address, word = driver.allocate(4), pinned_word(driver)
    with pytest.raises(DeviceError, match="not within a device allocation"):
        driver.memset(address, 0, 5, 0)
    with pytest.raises(DeviceError, match="overruns its pinned allocation"):
        driver.copy_to_host(ctypes.addressof(word) + 2, address, 4, 0)
    driver.free(address)
    with pytest.raises(DeviceError, match="cannot free"):
        driver.free(address)
    driver.allocate(4)
    launch(driver, STORE, address)
    with pytest.raises(DeviceError, match="in freed memory"):
        driver.synchronize(0)


def test_addresses_are_reused_in_the_end(driver):
    seen = set()
    for _ in range(10_000):
        seen.add(address := driver.allocate(4))
        driver.free(address)
    assert 1000 < len(seen) < 5000


@pytest.mark.parametrize("call", ["allocate", "synchronize", "pageable"])
def test_some_calls_invalidate_a_capture(driver, call):
    stream, address, host = driver.create_stream(), driver.allocate(4), np.zeros(1, np.int32)
    calls = {
        "allocate": lambda: driver.allocate(4),
        "synchronize": lambda: driver.synchronize(stream),
        "pageable": lambda: driver.copy_to_device(address, host.ctypes.data, 4, stream),
    }
    driver.begin_capture(stream)
    with pytest.raises(DeviceError, match="being captured"):
        calls[call]()
    with pytest.raises(DeviceError, match=f"invalidated by .*{call}"):
        driver.end_capture(stream)
    driver.synchronize(stream)


def test_refuses_to_run_in_another_rounding_mode():
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    toward_zero = {"x86_64": 0xC00, "aarch64": 0xC00000}[platform.machine()]
    with pytest.raises(DeviceError, match="floating-point mode"):
        try:
            libm.fesetround(toward_zero)
            run(STORE, Out(1, "int32"))
        finally:
            libm.fesetround(0)


def test_the_core_has_each_operation_that_a_rule_names():
    names = {rule.operation for rule in RULES if "{" not in rule.operation}
    assert [name for name in names if find_operation(name) is None] == []
