"""Two real speech models, whose output's length comes from data. Each is downloaded by name."""

import numpy as np
import onnx
import pytest
from onnx_helpers import onnx_runtime

import rabbet

pytestmark = pytest.mark.slow


def downloaded(repository, file):
    return pytest.importorskip("huggingface_hub").hf_hub_download(repository, file)


def saved(source, folder):
    """A loaded file has no model to compile again, so it serves every call with one program."""
    rabbet.compile(source, target="cpu", cache=False).save(folder / "speech.rabbet")
    return rabbet.load(folder / "speech.rabbet")


def distance(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_piper(tmp_path):
    path = downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    model, rng = saved(path, tmp_path), np.random.default_rng(0)
    for lengths, pace in [([40], 1), ([13], 1.5), ([4], 1), ([1], 1), ([9, 6], 0.8)]:
        inputs = {
            "input": rng.integers(1, 130, (len(lengths), max(lengths))),
            "input_lengths": np.int64(lengths),
            "scales": np.float32([0, pace, 0]),  # the first and the last scale the noise
        }
        assert distance(model.run(inputs)["output"], onnx_runtime(path, inputs)["output"]) < 1e-3
    noisy = model.run(inputs | {"scales": np.float32([0.667, 1, 0.8])})["output"]
    assert 0.001 < noisy.std() < 1


def test_kokoro(tmp_path):
    """The vocoder takes the phases of an STFT, many of whose bins hold only rounding errors.

    So no two implementations give the same waveform, nor do ONNX Runtime's own optimisation levels.
    The model is compared up to that STFT, and from it on.
    """
    proto = onnx.load(downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    (stft,) = (node for node in proto.graph.node if node.op_type == "STFT")
    spectrum = stft.output[0]
    proto.graph.output.add(name=spectrum)
    onnx.save(proto, whole := tmp_path / "whole.onnx")
    stft.output[0] = "unused"
    proto.graph.input.append(onnx.helper.make_tensor_value_info(spectrum, 1, None))
    onnx.save(proto, vocoder := tmp_path / "vocoder.onnx")

    model, rng = saved(whole, tmp_path), np.random.default_rng(0)
    for length, speed in [(14, 1), (7, 1.3), (1, 1)]:
        inputs = {
            "input_ids": rng.integers(1, 150, (1, length)),
            "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32),
            "speed": np.float32([speed]),
        }
        ours = model.run(inputs)
        assert distance(ours[spectrum], onnx_runtime(whole, inputs)[spectrum]) < 2e-2
        theirs = onnx_runtime(vocoder, inputs | {spectrum: ours[spectrum]})
        assert distance(ours["waveform"], theirs["waveform"]) < 1e-3
