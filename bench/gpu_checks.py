"""Hold the GPU kernels to what the assembler, the disassembly and the simulator can show.

No GPU is used, and nothing here is a timing. Exits with 1 if a figure misses its bound.
"""

import math
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import suite
from mlir import ir

import rabbet
from rabbet import ops
from rabbet._cli import ptxas
from rabbet._from_onnx.model import open_model
from rabbet_lowering import compiler, pipeline
from rabbet_lowering.gpu import GpuBackend
from rabbet_lowering.gpu.attention import ATTENTION_TILES
from rabbet_lowering.gpu.hopper_attention import WARPGROUP_TILES
from rabbet_lowering.gpu.product import Product
from rabbet_lowering.gpu.size_classes import classes_of
from rabbet_lowering.gpu.tiling import TILES, Unit
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.schedule import kind_of
from rabbet_lowering.kernel.tensor import Role
from rabbet_lowering.scheduling import ChooseSchedules
from rabbet_lowering.settings import Settings
from rabbet_runtime.cuda.executor import CudaExecutor
from rabbet_runtime.program import Program
from rabbet_runtime.sim import SimulatedDriver

ARCHS = ("sm_80", "sm_90a")
SUITE_TARGETS = (
    *(("sm_75", "float32"), ("sm_80", "float32"), ("sm_90", "float32")),
    *(("sm_80", "float16"), ("sm_90a", "float16")),
)
MOST_LAUNCHES = {"minilm": 48, "resnet50": 60}
MOST_ERROR = {"float32": 1e-5, "float16": 2e-3}
SASS_LINE = r"^(\.L\w+):|^\s+/\*\w+\*/\s+(@\S+ )?(\w+)(?:.*`\((\.L\w+))?"
TRITON_ATTENTION = Path(__file__).parents[1] / "test/runtime/ptx_oracle/attention_tma_sm90.ptx"

missed = []


def bounded(text, holds):
    """A table's cell, marked and remembered if its figure is out of bounds."""
    if not holds:
        missed.append(text)
    return text if holds else f"{text} MISSED"


@dataclass
class Built:
    program: Program
    schedules: list[str]
    sm_count: int

    @staticmethod
    def of(graph, arch, precision="float32", **overrides):
        kernels = compiler.lower(graph.module, Settings("cuda", arch, precision), "kernels")
        scheduled = pipeline.run(kernels, [ChooseSchedules("cuda", arch, **overrides)])
        schedules = re.findall(r"schedule = (#rabbet\.\w+(?:<.*?>)?)", str(scheduled))
        program = compiler.build(scheduled, Settings("cuda", arch))
        return Built(program, schedules, overrides.get("cores", 132))

    def simulate(self, inputs):
        """The first output, and the counts of each launch."""
        driver = SimulatedDriver(self.program.code.arch, sm_count=self.sm_count)
        executor = CudaExecutor(self.program, driver, isolate=True)
        return executor.run(executor.signature.arrays((), inputs))[0], list(driver.launches)

    def assemble(self):
        """ptxas's report, and cells for registers, bytes spilled, and notes."""
        report = ptxas.assemble(self.program.code.ptx, self.program.code.arch)
        usages = report.kernels.values()
        spills = sum(usage.spill_bytes for usage in usages)
        return report, (
            max(usage.registers for usage in usages),
            bounded(spills, spills == 0),
            bounded(len(report.notes), not report.notes),
        )


def disassemble(report):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(report.cubin)
        file.flush()
        return subprocess.check_output([ptxas.find("nvdisasm"), file.name], text=True)


def loop_mix(sass):
    """The opcodes of the shortest loop that has both products and exponentials."""
    opcodes, labels, loops = [], {}, []
    for label, guard, opcode, target in re.findall(SASS_LINE, sass, re.MULTILINE):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        if guard and opcode == "BRA" and target in labels:  # A retried wait jumps back unguarded.
            loops.append(Counter(opcodes[labels[target] :]))
    return min((x for x in loops if x["MUFU"] and x["HGMMA"] + x["HMMA"]), key=Counter.total)


def graph_of(function, dtype, *shapes):
    graph = rabbet.Graph("check")
    graph.output("y", function(*(graph.input(f"x{i}", s, dtype) for i, s in enumerate(shapes))))
    return graph


def layer(m, n, k, dtype):
    return graph_of(lambda a, b, bias: ops.relu(a @ b + bias), dtype, (m, k), (k, n), (n,))


def attention(queries, keys, dtype, depth=32):
    return graph_of(ops.attention, dtype, (1, 2, queries, depth), *[(1, 2, keys, depth)] * 2)


def relative_error(got, expected):
    return np.abs(got.astype(np.float64) - expected).max() / np.abs(expected).max()


def simulate_at_random(graph, built):
    """A cell for the error against the reference interpreter, and the counts of each launch."""
    rng, specs = np.random.default_rng(0), built.program.inputs
    inputs = {spec.name: rng.standard_normal(spec.shape).astype(spec.dtype) for spec in specs}
    got, launches = built.simulate(inputs)
    error = relative_error(got, graph.evaluate(inputs)["y"])
    return bounded(f"{error:.1e}", error <= MOST_ERROR[specs[0].dtype]), launches


def tensor_cores(_):
    """relu(A·B + bias) in float16."""
    suite.print_heading(
        "m×n×k, arch", "SASS", "kernels", "tile", "stages", "registers", "spills", "notes"
    )
    for sizes in ((4096, 4096, 4096), (1024, 512, 1024)):
        for arch, wanted in zip(ARCHS, ("HMMA", "HGMMA"), strict=True):
            built, is_small = Built.of(layer(*sizes, "float16"), arch), sizes[0] < 4096
            report, cells = built.assemble()
            sass = disassemble(report)
            found = re.search(r"tile = \[(\d+), (\d+).*stages = (\d+)", built.schedules[0])
            *sides, stages = map(int, found.groups())
            count, kernels = sass.count(f" {wanted}."), len(built.program.kernels)
            suite.print_row(
                f"{'×'.join(map(str, sizes))}, {arch}",
                bounded(f"{count} {wanted}", count > 0),
                bounded(kernels, is_small or kernels == 1),
                bounded("{}×{}".format(*sides), is_small or min(sides) >= 128),
                bounded(stages, is_small or stages >= 3),
                *cells,
            )


def forced_tiles():
    """Each has more steps than stages, and one SM takes several tiles."""
    for unit, tiles in TILES.items():
        dtype, arch = "float32" if unit is Unit.FMA else "float16", ARCHS[unit is Unit.WGMMA]
        for tile in tiles:
            graph = layer(2 * tile.rows, 2 * tile.columns, 64 * (tile.stages + 2), dtype)
            built = Built.of(graph, arch, tile=tile.name, split_k=1, cores=1)
            assert f"tile = [{tile.rows}, {tile.columns}" in built.schedules[0]
            yield f"{unit.value} {tile.name}", graph, built
    for dtype in ("float16", "float32"):
        for tile in ATTENTION_TILES:
            graph = attention(2 * tile.height, 4 * tile.keys, dtype)
            built = Built.of(graph, "sm_80", tile=tile.tile_name)  # It is that, or an error.
            yield f"attention {tile.tile_name} f{dtype[-2:]}", graph, built
    for tile in WARPGROUP_TILES:
        graph = attention(2 * tile.height, 4 * tile.keys, "float16", depth=64)
        yield (
            f"attention {tile.tile_name}",
            graph,
            Built.of(graph, "sm_90a", tile=tile.tile_name, cores=1),
        )


def tiles(_):
    """Every tile, forced at a small size. Wavefronts are the main loop's, over the ideal."""
    suite.print_heading(
        "tile", "error", "wavefronts", "sectors used", "registers", "spills", "notes"
    )
    for name, graph, built in forced_tiles():
        error, (launch,) = simulate_at_random(graph, built)
        loading = launch.loading_loop if "wgmma" in built.program.code.ptx else launch.main_loop
        conflicts, used = launch.main_loop.conflict_factor, loading.sector_efficiency
        cells = bounded(f"{conflicts:.3f}", conflicts <= 1.05), bounded(f"{used:.1%}", used >= 0.95)
        suite.print_row(name, error, *cells, *built.assemble()[1])


def odd_sizes(_):
    """The simulated error of relu(A·B + bias) in float16, over the largest output."""
    suite.print_heading("m×n×k", *ARCHS)
    for sizes in ((197, 776, 1000), (1, 384, 1031), (130, 67, 9)):
        graph = layer(*sizes, "float16")
        errors = [simulate_at_random(graph, Built.of(graph, arch))[0] for arch in ARCHS]
        suite.print_row("×".join(map(str, sizes)), *errors)


def attention_loop(_):
    """A warp's instructions for 16 queries and 128 keys, at a head depth of 128 in float16."""
    shown = ("HGMMA", "HMMA", "MUFU", "FFMA", "FMUL", "FADD", "FMNMX", "F2FP", "BAR")
    suite.print_heading("kernel", "all", *shown)
    graph = graph_of(ops.attention, "float16", *[(1, 1, 384, 128)] * 3)
    # The tile of mma.sync has half as many keys to a step.
    for name, ptx, steps in (
        ("warpgroup_attention", Built.of(graph, "sm_90a", tile="q128k128g").program.code.ptx, 1),
        ("attention_tiles", Built.of(graph, "sm_90a", tile="q64k64").program.code.ptx, 2),
        ("Triton", TRITON_ATTENTION.read_text(), 1),
    ):
        mix = loop_mix(disassemble(ptxas.assemble(ptx, "sm_90a")))
        suite.print_row(name, steps * mix.total(), *(steps * mix[opcode] for opcode in shown))


def attention_memory(_):
    """All the bytes of softmax(Q·Kᵀ)·V in float16, with 8 heads of 64."""
    suite.print_heading("length", "bytes per token")
    for length in (1024, 16384):
        shapes = [(1, 8, length, 64)] * 3
        graph = graph_of(lambda q, k, v: ops.softmax(q @ k.mT, axis=-1) @ v, "float16", *shapes)
        size = sum(buffer.size for buffer in Built.of(graph, "sm_80").program.buffers) // length
        suite.print_row(length, bounded(size, size == 4 * 8 * 64 * 2))


def import_model(folder, name):
    """The graph, with its dimensions fixed at those of the model's sample inputs, and those."""
    model = open_model(suite.model_path(folder, name))
    inputs = dict(np.load(folder / f"{name}.inputs.npz"))
    pairs = [pair for x in model.inputs for pair in zip(x.shape, inputs[x.name].shape, strict=True)]
    return model.to_graph({str(n): size for n, size in pairs if not isinstance(n, int)}), inputs


def models(arguments):
    """Launches, with the second ones of split reductions counted apart; and ptxas's verdict."""
    suite.print_heading("model", "arch", "precision", "launches", "registers", "spills", "notes")
    for name in arguments.names:
        graph, _ = import_model(arguments.models, name)
        for arch, precision in SUITE_TARGETS:
            built = Built.of(graph, arch, precision)
            steps = built.program.launches
            splits = sum(built.program.kernels[s.kernel].name.endswith("_totals") for s in steps)
            count = len(steps) - splits
            launches = bounded(f"{count} + {splits}", count <= MOST_LAUNCHES.get(name, count))
            suite.print_row(name, arch, precision, launches, *built.assemble()[1])


def minilm(arguments):
    """MiniLM at 1×128, simulated with all checks on, against the float32 reference outputs."""
    suite.print_heading("precision, arch", "error", "cosine", "most bytes/FMA")
    graph, inputs = import_model(arguments.models, "minilm")
    expected = next(iter(np.load(arguments.models / "minilm.outputs.npz").values())).ravel()
    for precision, arch in (("float32", "sm_80"), *(("float16", arch) for arch in ARCHS)):
        got, launches = Built.of(graph, arch, precision).simulate(inputs)
        got = got.astype(np.float64).ravel()
        error = relative_error(got, expected)
        cosine = got @ expected / (np.linalg.norm(got) * np.linalg.norm(expected))

        loaded, work = defaultdict(int), defaultdict(int)
        for launch in (x for x in launches if x.kernel.startswith("matmul")):
            kernel = launch.kernel.removesuffix("_totals")
            loaded[kernel] += launch.total.global_load_bytes
            work[kernel] += launch.total.multiply_adds
        traffic = max(loaded[kernel] / work[kernel] for kernel in work)
        suite.print_row(
            f"{precision}, {arch}",
            bounded(f"{error:.1e}", precision != "float32" or error <= 1e-4),
            bounded(f"{cosine:.6f}", cosine >= 0.999),
            bounded(f"{traffic:.3f}", traffic <= 0.25),
        )


def occupancy(arguments):
    """Free-shaped MiniLM at 1×128: modelled cycles, and the fewest that use half the SMs."""
    suite.print_heading("product", "arch", "precision", "blocks", "cycles", "or blocks", "cycles")
    graph = open_model(suite.model_path(arguments.models, "minilm")).to_graph({})
    for arch, precision in SUITE_TARGETS[1:]:
        module = compiler.lower(graph.module, Settings("cuda", arch, precision), "scheduled")
        with module.context, ir.Location.unknown():
            backend = GpuBackend(Launches(module))
            for kernel in backend.launches.kernels.values():
                if kernel.anchor.role is Role.CONTRACTION:
                    with backend.draft(kernel) as block:
                        suite.print_row(kernel.name, arch, precision, *costs_at_128_rows(block))


def costs_at_128_rows(block):
    attribute = block.kernel.function.opview.schedule
    large = kind_of("cuda", attribute).from_attribute(attribute)
    chosen = next(iter(classes_of(block.kernel, large).values()), large)
    tiling, element = (
        large.tiling(block).with_rows(128, 256),
        block.once(Product).arithmetic.element,
    )

    def figures(schedule):
        blocks = tiling.workload.blocks(schedule.as_tile(element), schedule.split_k)
        return blocks, round(schedule.cost_in(block, tiling))

    (blocks, cycles), half = figures(chosen), block.gpu.sms // 2
    fuller = [each for each in map(figures, large.candidates_in(block, tiling)) if each[0] >= half]
    if blocks >= half:
        return blocks, cycles, "", ""
    rival = min(fuller, key=lambda each: each[1], default=("none", math.inf))
    return blocks, bounded(cycles, cycles <= rival[1]), *rival


CHECKS = (tensor_cores, tiles, odd_sizes, attention_loop, attention_memory)
CHECKS += (minilm, occupancy, models)
CHECKS = {check.__name__: check for check in CHECKS}


def main():
    parser = suite.argument_parser(__doc__)
    parser.add_argument("--only", action="append", choices=CHECKS, help="default: every check")
    arguments = parser.parse_args()
    for name in arguments.only or CHECKS:
        print(f"\n{CHECKS[name].__doc__}")
        CHECKS[name](arguments)
    print(f"\n{len(missed)} figures missed their bounds. None was measured on a GPU.")
    raise SystemExit(bool(missed))


if __name__ == "__main__":
    main()
