"""Runs a packed GPU kit without a GPU: `python gpu_kit_rehearsal.py KIT [run.py's flags]`.

The real `cuda.bindings` talks to the simulator, through the library $CUDA_SHIM, as a GPU of
$CUDA_SHIM_ARCH. With $FAKE_TORCH_CUDA, PyTorch computes on the CPU, and its streams, graphs and
events only check how they are called. The kit's worker processes import this module again, and so
get the same.
"""

import contextlib
import functools
import os
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[3]
ABSENT = ("rabbet", "rabbet_runtime.cpu", "mlir", "onnx", "llvmlite", "ml_dtypes")


def install_shim():
    sys.modules.update(dict.fromkeys(ABSENT))
    # An editable install's finder would hand out the checkout's runtime, ahead of the kit's.
    sys.meta_path[:] = [f for f in sys.meta_path if "_editable" not in type(f).__module__]
    sys.path[:0] = [sys.argv[1], str(ROOT / "test" / "runtime")]
    import rabbet_runtime.sim

    assert Path(rabbet_runtime.__file__).is_relative_to(sys.argv[1])
    # The kit's copy of the runtime has no native library, and the shim needs the simulator's.
    rabbet_runtime.sim.__path__.append(str(ROOT / "runtime" / "rabbet_runtime" / "sim"))
    import libcuda_shim

    libcuda_shim.install(os.environ["CUDA_SHIM"], os.environ.get("CUDA_SHIM_ARCH", "sm_90"))


class TorchWithoutGpu:
    def __init__(self, torch):
        self._torch = torch
        self.compile = functools.partial(torch.compile, backend="aot_eager")
        names = ["is_available", "set_device", "synchronize", "current_stream", "stream", "graph"]
        names += ["Stream", "Event", "CUDAGraph", "_sleep"]
        self.cuda = mock.Mock(spec_set=names)
        for name in names:
            setattr(self.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
        self.cuda.stream.return_value = self.cuda.graph.return_value = contextlib.nullcontext()
        self.cuda.current_stream.return_value = mock.Mock(cuda_stream=0)
        self.cuda.Event.return_value.elapsed_time.return_value = 100.0

    def from_dlpack(self, array):
        """Asks for the capsule as PyTorch does on a side stream, but cannot read a GPU's memory."""
        assert array.__dlpack_device__() == (2, 0)
        assert "dltensor" in repr(array.__dlpack__(stream=0x5EED, max_version=(1, 0)))
        return self._torch.from_numpy(array.numpy())

    def __getattr__(self, name):
        return getattr(self._torch, name)


def fake_torch_cuda():
    import calls
    import exchange
    import timing

    timing.torch = exchange.torch = TorchWithoutGpu(timing.torch)
    timing.DEVICE, timing.CALLS_PER_GRAPH, timing.ROUNDS, timing.WARM_UP_CALLS = "cpu", 1, 1, 1
    calls.WARM_UP_CALLS, calls.CALLS = 1, 3


install_shim()
if __name__ == "__main__":
    import run

    sys.exit(run.main())
elif os.environ.get("FAKE_TORCH_CUDA"):
    fake_torch_cuda()
elif os.environ.get("CHECK_WITHOUT_REPLAYS"):
    import checks

    checks.CALLS = 1
