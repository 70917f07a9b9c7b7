"""Compile the GPU kit into a folder, to be copied to a machine with a GPU. It needs no GPU itself.

    python bench/gpu_kit/pack.py build/gpu-kit [--arch sm_89]

There, `python gpu-kit/run.py` needs only NumPy, cuda-bindings and PyTorch.
"""

import argparse
import dataclasses
import shutil
import sys
from pathlib import Path

import cases
import formats
import on_rabbet
import weights

import rabbet
import rabbet_runtime
from rabbet_runtime import artifact

HERE = Path(__file__).resolve().parent
ORACLE = HERE.parents[1] / "test" / "runtime" / "ptx_oracle"
ARCHS = ("sm_80", "sm_90a")
MOST_BYTES = 40_000_000


def as_bits(tensors):
    """bfloat16 relabelled as uint16, which the runtime can handle without ml_dtypes."""
    return tuple(dataclasses.replace(t, dtype=formats.storage(t.dtype).name) for t in tensors)


def pack_case(case, arch, path):
    graph = rabbet.Graph()
    source = weights.Weights(case.dtype, graph.constant)
    inputs = [
        graph.input(f"input{position}", spec.shape, "int64" if spec.words else case.dtype)
        for position, spec in enumerate(case.inputs)
    ]
    for position, output in enumerate(formats.as_tuple(case.build(on_rabbet, source)(*inputs))):
        graph.output(f"output{position}", output)
    precision = "tf32" if case.precision == "tf32" else "float32"
    rabbet.compile(graph, arch=arch, precision=precision, cache=False).save(path)
    program = artifact.read(path)
    tables = {name: as_bits(getattr(program, name)) for name in ("inputs", "outputs", "buffers")}
    weights.save(dataclasses.replace(program, **tables), source.deviations, case.dtype, path)
    return len(program.launches)


def copy(source, patterns, destination):
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        target = destination / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--arch", action="append", help=f"default: {' and '.join(ARCHS)}")
    parser.add_argument("--small", action="store_true", help="sizes that the simulator can run")
    arguments = parser.parse_args()
    folder = arguments.folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder")

    for arch in arguments.arch or ARCHS:
        (folder / "programs" / arch).mkdir(parents=True, exist_ok=True)
        for name, case in (cases.SMALL if arguments.small else cases.FULL).items():
            try:
                launches = pack_case(case, arch, folder / "programs" / arch / f"{name}.rabbet")
            except rabbet.Error as error:
                raise SystemExit(f"{name}: {error}") from None
            print(f"{arch:7} {name:36} launches: {launches}", flush=True)
    copy(HERE, ["*.py"], folder)
    copy(Path(rabbet_runtime.__file__).parent, ["**/*.py"], folder / "rabbet_runtime")
    copy(ORACLE, ["*.ptx", "*.json"], folder / "ptx_oracle")

    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder} holds {size / 1e6:.1f} MB; the limit is {MOST_BYTES / 1e6:.0f} MB")
    return int(size > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
