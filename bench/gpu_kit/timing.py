"""Races of replayed graphs: Rabbet and PyTorch on one stream, between CUDA events.

Every contender has its inputs on the GPU already, and is recorded as a CUDA graph of several calls,
so that neither Python nor launch overhead is counted for anyone. The contenders take turns, so that
they share the same clocks and heat. What the timed graphs computed is then compared.
"""

import gc
import math
import statistics
from dataclasses import replace

import formats
import numpy as np
import torch
from cases import CASES

from rabbet_runtime.cuda.device import LoadedProgram
from rabbet_runtime.cuda.resources import Resources
from rabbet_runtime.cuda.runs import Runs
from rabbet_runtime.program import Copy, Launch
from rabbet_runtime.signature import Signature
from rabbet_runtime.sizing import Stages

DEVICE = "cuda"
WARM_UP_CALLS = 3
CALLS_PER_GRAPH = 10
ROUNDS, ROUND_SECONDS = 9, 0.02


class RabbetGraph:
    """A program with no branches, as the runtime itself would queue it."""

    def __init__(self, program, driver, inputs):
        self._driver, self._resources = driver, Resources(driver)
        steps = [step for step in program.plan if isinstance(step, Launch | Copy)]
        stages, values = Stages(program), Signature(program.inputs).solve([x.shape for x in inputs])
        runs = Runs(program.plan, stages.input_requirements).all
        with driver.current():
            self._loaded = loaded = LoadedProgram(program, stages, runs, self._resources, False)
            sizes = stages.first.size(values)
            _, self._shape, self._dtype = sizes.outputs[0]
            loaded.placement.begin_call(dict(enumerate(inputs)), {})
            loaded.placement.place(sizes)
            for run in runs:
                loaded.send_table(run, values)
            for step in steps:
                loaded.queue(step, values)
            # Whatever is in the output later, the graph wrote it.
            size = math.prod(self._shape) * self._dtype.itemsize
            driver.memset(loaded.placement.output_address(0), 0xFF, size, loaded.stream)
            driver.synchronize(loaded.stream)
            driver.begin_capture(loaded.stream)
            for step in steps * CALLS_PER_GRAPH:
                loaded.queue(step, values)
            graph = driver.end_capture(loaded.stream)
        self._graph = self._resources.hold(graph, driver.destroy_graph)
        self._stream = torch.cuda.current_stream().cuda_stream

    def replay(self):
        with self._driver.current():
            self._driver.launch_graph(self._graph, self._stream)

    def result(self):
        array, source = np.empty(self._shape, self._dtype), self._loaded.placement
        with self._driver.current():
            address = source.output_address(0)
            self._driver.copy_to_host(array.ctypes.data, address, array.nbytes, self._stream)
            self._driver.synchronize(self._stream)
        return array

    def close(self):
        self._resources.close()


def without_overlap(program):
    plan = [replace(x, dependent=False) if isinstance(x, Launch) else x for x in program.plan]
    return replace(program, plan=tuple(plan))


class TorchGraph:
    def __init__(self, forward, inputs):
        # A graph does not keep alive the tensors that it reads.
        self._kept = forward, inputs
        # Compiling, cuDNN's search and cuBLAS's workspace must all come before the capture.
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_CALLS):
                forward(*inputs)
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            for _ in range(CALLS_PER_GRAPH - 1):
                forward(*inputs)  # Dropped at once, so that each call reuses the same memory.
            self._outputs = formats.as_tuple(forward(*inputs))

    def replay(self):
        self._graph.replay()

    def result(self):
        return to_host(self._outputs[0])


def to_device(array):
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(DEVICE)
    return torch.from_numpy(array).to(DEVICE)


def to_host(tensor):
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def weight_to_device(array):
    """A weight with its channels last makes cuDNN keep the activations so too."""
    tensor = to_device(array)
    return tensor.contiguous(memory_format=torch.channels_last) if array.ndim == 4 else tensor


def seconds_per_call(graph, replays):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # Keeps the GPU busy while the host queues what is timed.
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / (replays * CALLS_PER_GRAPH)


def race(graphs):
    """The median seconds of one call of each."""
    replays = {
        name: math.ceil(ROUND_SECONDS / (CALLS_PER_GRAPH * seconds_per_call(graph, 1)))
        for name, graph in graphs.items()
    }
    names, samples = list(graphs), {name: [] for name in graphs}
    for turn in range(ROUNDS):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(seconds_per_call(graphs[name], replays[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def configure(kit, precision):
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU: install a build for CUDA")
    gc.collect()  # Freeing an earlier job's memory in the middle of a capture would ruin that.
    torch.cuda.set_device(kit.device)
    torch.backends.cudnn.benchmark = True
    # PyTorch's defaults allow TF32 in float32 convolutions, and sums of halves in half precision.
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def for_peer(array, case):
    """A network keeps its float32 inputs in Rabbet. PyTorch is spared their conversion."""
    return to_device(formats.narrow(array, case.dtype) if array.dtype == np.float32 else array)


def judge_race(ours, peer, case):
    # Both sides round.
    error = formats.relative_error(ours, peer)
    return formats.judged(error, 2 * case.tolerance, "Rabbet and PyTorch disagree")


@torch.no_grad()
def time_case(kit, name, kind):
    """Rabbet against PyTorch's libraries for the `kind` "replay", or else `torch.compile`."""
    case, compiled = CASES[name], kind == "compiled"
    configure(kit, case.precision)
    arrays = case.timed_inputs(kit)
    tensors = [for_peer(array, case) for array in arrays]
    forward = case.on_torch(kit, weight_to_device)
    if compiled:
        torch.compiler.reset()  # The cases share code, whose recompilations are limited.
        forward = torch.compile(forward, fullgraph=True, dynamic=False)
    graphs = {"peer": TorchGraph(forward, tensors)}
    if case.is_memory_bound and not compiled:
        graphs["copy"] = TorchGraph(torch.clone, tensors[:1])
    program = kit.program(name)
    graphs["rabbet"] = RabbetGraph(program, kit.driver(), arrays)
    if any(launch.dependent for launch in program.launches) and not compiled:
        graphs["serial"] = RabbetGraph(without_overlap(program), kit.driver(), arrays)

    row = {"seconds": race(graphs), "peer": "torch.compile" if compiled else case.library}
    row |= judge_race(graphs["rabbet"].result(), graphs["peer"].result(), case)
    for contender in graphs.keys() & {"rabbet", "serial"}:
        graphs[contender].close()
    if case.flops:
        row["tflops"] = case.flops / row["seconds"]["rabbet"] / 1e12
    if "copy" in graphs:
        row["share_of_copy"] = row["seconds"]["copy"] / row["seconds"]["rabbet"]
    return row
