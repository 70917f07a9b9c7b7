"""Download two speech models that are published as ONNX, and make inputs to race them on.

python bench/fetch_models.py FOLDER [MODEL ...]
"""

import os
import shutil

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import suite
from huggingface_hub import hf_hub_download

RNG = np.random.default_rng(0)
RECIPES = {
    "piper": (
        ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        {
            "input": RNG.integers(1, 130, (1, 80)),
            "input_lengths": np.int64([80]),
            "scales": np.float32([0, 1, 0]),  # With noise, each engine would make another length.
        },
    ),
    "kokoro": (
        ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        {
            "input_ids": RNG.integers(1, 150, (1, 30)),
            "style": np.zeros((1, 256), np.float32),
            "speed": np.float32([1]),
        },
    ),
}


def main():
    folder, names = suite.chosen_recipes(__doc__, RECIPES)
    for name in names:
        source, inputs = RECIPES[name]
        shutil.copyfile(hf_hub_download(*source), folder / f"{name}.onnx")
        np.savez(folder / f"{name}.inputs.npz", **inputs)


if __name__ == "__main__":
    main()
