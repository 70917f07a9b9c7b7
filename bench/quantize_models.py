"""Quantise exported models with ONNX Runtime's tools, into the files that people ship.

    python bench/quantize_models.py FOLDER [MODEL ...]

FOLDER must hold what `make models` and `bench/export_smollm2.py` write, and gets MODEL.onnx and
MODEL.inputs.npz for each. The inputs of a language model are those of one decoding step.
"""

import logging
import tempfile
from functools import partial

import engines
import numpy as np
import onnx
import suite
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, matmul_nbits_quantizer

CALIBRATION_IMAGES = 8


class Shifted(quantization.CalibrationDataReader):
    """The sample image, moved about."""

    def __init__(self, inputs):
        shifts = range(0, 20 * CALIBRATION_IMAGES, 20)
        self._calls = ({k: np.roll(x, (n, -n), (2, 3)) for k, x in inputs.items()} for n in shifts)

    def get_next(self):
        return next(self._calls, None)


def sample_inputs(source):
    return dict(np.load(source.with_suffix(".inputs.npz")))


def dynamic(source, target):
    with tempfile.TemporaryDirectory() as folder:
        model = onnx.load(source)
        del model.graph.value_info[:]  # The quantiser transposes weights, and leaves these stale.
        onnx.save(model, f"{folder}/model.onnx")
        quantization.quantize_dynamic(f"{folder}/model.onnx", target)
    return sample_inputs(source)


def static(form, source, target):
    """Unsigned activations, which are the fastest for the peers on x86."""
    inputs, unsigned = sample_inputs(source), quantization.QuantType.QUInt8
    options = {"quant_format": form, "activation_type": unsigned, "per_channel": True}
    quantization.quantize_static(source, target, Shifted(inputs), **options)
    return inputs


def four_bits(form, source, target):
    model = onnx.load(source)
    options = {"block_size": 32, "accuracy_level": 4, "quant_format": form}
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(model, is_symmetric=True, **options)
    quantizer.process()
    onnx.save(quantizer.model.model, target)
    return decoding_step(source)


def decoding_step(source):
    """The inputs for the last token of the sample text, after all the others."""
    ids = sample_inputs(source.with_stem("smollm2_135m"))["input_ids"]
    first, *pasts = onnx.load(source, load_external_data=False).graph.input
    heads, depth = (pasts[0].type.tensor_type.shape.dim[axis].dim_value for axis in (1, 3))
    empty = {x.name: np.zeros((1, heads, 0, depth), np.float32) for x in pasts}
    _, *presents = engines.onnxruntime(source, 2)({first.name: ids[:, :-1], **empty})
    return {first.name: ids[:, -1:], **dict(zip(empty, presents, strict=True))}


RECIPES = {
    "distilbert_quantized": ("distilbert", dynamic),
    "resnet50_quantized_qdq": ("resnet50", partial(static, QuantFormat.QDQ)),
    "resnet18_quantized_qoperator": ("resnet18", partial(static, QuantFormat.QOperator)),
    "smollm2_quantized_qdq": ("smollm2_cached", partial(four_bits, QuantFormat.QDQ)),
    "smollm2_quantized_nbits": ("smollm2_cached", partial(four_bits, QuantFormat.QOperator)),
}


def main():
    folder, names = suite.chosen_recipes(__doc__, RECIPES)
    logging.disable(logging.WARNING)
    for name in names:
        print(f"quantising {name}", flush=True)
        source, quantize = RECIPES[name]
        target = folder / f"{name}.onnx"
        inputs = quantize(suite.model_path(folder, source), target)
        np.savez(target.with_suffix(".inputs.npz"), **inputs)


if __name__ == "__main__":
    main()
