"""Check the models of export_zoo.py against ONNX Runtime, each at two sizes from one compile.

python bench/check_zoo.py --models build/models [MODEL ...]
"""

import sys

import engines
import numpy as np
import suite

import rabbet
import rabbet_runtime

KINDS = ("efficientnet", "mobilenet", "whisper", "t5", "wav2vec2", "detr", "dinov2")
NAMES = tuple(kind + exporter for kind in KINDS for exporter in ("", "_traced"))


def check(path, threads):
    """The error at each size."""
    saved = path.with_suffix(".rabbet")
    # A saved program cannot specialise, so this shows that the one program serves both sizes.
    rabbet.compile(path, target="cpu", cache=False).save(saved)
    model = rabbet_runtime.load(saved, threads=threads)
    saved.unlink()
    peer = engines.onnxruntime(path, threads, optimise=False)
    cases = [dict(np.load(path.with_suffix(suffix))) for suffix in (".inputs.npz", ".other.npz")]
    return [engines.relative_error(model.run(inputs).values(), peer(inputs)) for inputs in cases]


def main():
    arguments = suite.argument_parser(__doc__, NAMES).parse_args()
    suite.print_heading("relative error", "traced sizes", "other sizes")
    failed = False
    for name in arguments.names:
        path = suite.model_path(arguments.models, name, "export_zoo.py")
        try:
            errors = check(path, arguments.threads)
        except rabbet.Error as error:
            print(f"{name}: {error}", file=sys.stderr)
            errors = [np.nan, np.nan]
        suite.print_row(name, *(f"{error:.1e}" for error in errors))
        failed |= not np.max(errors) <= engines.TOLERANCE
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
