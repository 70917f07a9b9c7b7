"""A program's presence on one device: its module, its memory, and a stream to queue steps on."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rabbet_runtime.arrays import Operand
from rabbet_runtime.cuda import driver as api
from rabbet_runtime.cuda.resources import Region, Resources
from rabbet_runtime.dlpack import View
from rabbet_runtime.errors import ArtifactError
from rabbet_runtime.extent import Extent, evaluate
from rabbet_runtime.memory import ALIGNMENT, address_of
from rabbet_runtime.program import Copy, CudaCode, Launch, Program, Slot, TensorMap
from rabbet_runtime.sizing import Sizes, Stages

_ARCH = re.compile(r"sm_(\d+)(\d)([a-z]?)")


def with_a_slot_for_each_buffer(program: Program) -> Program:
    """`program`, with no two buffers in the same part of the arena."""
    slots: list[Slot] = []
    buffers = list(program.buffers)
    for position, buffer in enumerate(buffers):
        if buffer.space == "arena":
            buffers[position] = replace(buffer, index=len(slots))
            slots.append(Slot((buffer.size,)))
    return replace(program, slots=tuple(slots), buffers=tuple(buffers))


def check_device(code: CudaCode, driver: api.Driver) -> None:
    """Raise an `ArtifactError` unless the driver's GPU can execute `code`."""
    arch, has = _ARCH.fullmatch(code.arch), driver.compute_capability
    if arch is None:
        return
    needs = (int(arch[1]), int(arch[2]))
    if has < needs or (arch[3] == "a" and has != needs):
        raise ArtifactError(
            f"the program needs the instructions of {code.arch}, which {driver.name} lacks; "
            f'compile it with arch="sm_{has[0]}{has[1]}"'
        )


class LoadedProgram:
    """Queues launches and copies. `generation` changes whenever recorded addresses go stale.

    `borrowed` has, by space and index, the inputs and outputs of the current call that are in the
    caller's memory instead of ours.
    """

    def __init__(
        self, program: Program, stages: Stages, resources: Resources, isolate: bool
    ) -> None:
        assert isinstance(program.code, CudaCode)
        self._program = program
        self._driver = driver = resources.driver
        self.stream = resources.hold(driver.create_stream(), driver.destroy_stream)
        self._sm_count = driver.sm_count
        self.generation = 0
        self.borrowed: dict[tuple[str, int], int] = {}

        self._functions: list[int] = []
        if program.kernels:
            module = resources.hold(driver.load_module(program.code.ptx), driver.unload_module)
            self._functions = [driver.get_function(module, k.name) for k in program.kernels]
        self._shared_limits = [0 for _ in program.kernels]

        self._addresses: dict[str, dict[int, int]] = {
            space: {} for space in ("input", "output", "weight", "arena")
        }
        self._inputs = Region(resources, isolate=isolate)
        self._outputs = [Region(resources, isolate=isolate) for _ in stages]
        self._arenas = [Region(resources, isolate=isolate) for _ in stages]
        self._placed: list[Sizes | None] = [None for _ in stages]
        self._staging = Region(resources, pinned=True)
        self._upload_weights(Region(resources, isolate=isolate))

    def place(self, sizes: Sizes) -> None:
        """Give a stage's slots and outputs their memory. The stream must be idle."""
        stage = sizes.stage
        if self._placed[stage.number] is sizes:
            return
        self._placed[stage.number] = None
        self._place("arena", self._arenas[stage.number], list(stage.slots), sizes.slots)
        self._place("output", self._outputs[stage.number], list(stage.outputs), sizes.output_bytes)
        self._placed[stage.number] = sizes

    def upload(self, inputs: Sequence[Operand]) -> None:
        """Queue the copies of those `inputs` that need one. The stream must be idle."""
        sizes = [0 if _is_usable_in_place(array) else array.nbytes for array in inputs]
        self._place("input", self._inputs, range(len(inputs)), sizes)
        self._staging.place(sizes)
        places = zip(inputs, self._staging.addresses, self._inputs.addresses, strict=True)
        for index, (array, pinned, device) in enumerate(places):
            if not array.nbytes:
                continue
            if isinstance(array, View) and _is_usable_in_place(array):
                self.borrowed["input", index] = array.address
            elif isinstance(array, View):
                self._driver.copy_on_device(device, array.address, array.nbytes, self.stream)
            else:
                ctypes.memmove(pinned, address_of(array), array.nbytes)
                self._driver.copy_to_device(device, pinned, array.nbytes, self.stream)

    def queue(self, step: Launch | Copy, values: Mapping[str, int]) -> None:
        """Queue `step`, for the symbols `values`."""
        if isinstance(step, Launch):
            self._launch(step, values)
        elif (size := evaluate(self._program.buffers[step.source].size, values)) > 0:
            destination, source = self.address(step.destination), self.address(step.source)
            self._driver.copy_on_device(destination, source, size, self.stream)

    def address(self, buffer: int) -> int:
        """Where a buffer is on the device now."""
        place = self._program.buffers[buffer]
        borrowed = self.borrowed.get((place.space, place.index))
        return borrowed or self._addresses[place.space][place.index]

    def output_address(self, index: int) -> int:
        """Where an output is on the device now."""
        return self._addresses["output"][index]

    def _place(self, space: str, region: Region, keys: Sequence[int], sizes: Sequence[int]) -> None:
        replaced = True  # unless `place` returns, since it frees before it allocates
        try:
            replaced = region.place(sizes)
        finally:
            self.generation += replaced
        self._addresses[space].update(zip(keys, region.addresses, strict=True))

    def _upload_weights(self, region: Region) -> None:
        weights = self._program.weights
        self._place("weight", region, range(len(weights)), [weight.size for weight in weights])
        try:
            for weight, device in zip(weights, region.addresses, strict=True):
                if size := weight.size:
                    self._driver.copy_to_device(device, address_of(weight), size, self.stream)
        finally:  # after a failure the memory is freed, and earlier copies may be under way
            self._driver.synchronize(self.stream)

    def _launch(self, step: Launch, values: Mapping[str, int]) -> None:
        x, y, z = _evaluate_all(step.grid, values)
        if min(x, y, z) <= 0:
            return
        if step.persistent:
            x = min(x, self._sm_count)
        addresses = [self.address(buffer) for buffer in step.operands + step.results]
        words = [*addresses, *_evaluate_all(step.extents, values)]
        parameters = [word.to_bytes(8, "little", signed=word < 0) for word in words]
        for tensor in step.tensor_maps:
            parameters.append(self._encode(tensor, addresses[tensor.buffer], values))

        function, shared = self._functions[step.kernel], max(evaluate(step.scratch, values), 0)
        # Static shared memory counts against the default limit too, so always ask.
        if shared > self._shared_limits[step.kernel]:
            self._driver.allow_shared_memory(function, shared)
            self._shared_limits[step.kernel] = shared
        block = self._program.kernels[step.kernel].block
        self._driver.launch(function, (x, y, z), block, shared, parameters, self.stream)

    def _encode(self, tensor: TensorMap, address: int, values: Mapping[str, int]) -> bytes:
        # The driver refuses an empty tensor. A kernel reads nothing of one, so any valid map does.
        dims = tuple(max(size, 1) for size in _evaluate_all(tensor.dims, values))
        strides = tuple(stride or 16 for stride in _evaluate_all(tensor.strides, values))
        encoded = api.TensorMap(address, tensor.dtype, dims, strides, tensor.box, tensor.swizzle)
        return self._driver.encode_tensor_map(encoded)


def _is_usable_in_place(operand: Operand) -> bool:
    return isinstance(operand, View) and operand.address % ALIGNMENT == 0


def _evaluate_all(extents: Sequence[Extent], values: Mapping[str, int]) -> list[int]:
    return [evaluate(extent, values) for extent in extents]
