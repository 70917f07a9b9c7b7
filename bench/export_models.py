"""Export the benchmark's five models and two more to ONNX, with inputs and PyTorch's outputs.

    python bench/export_models.py FOLDER [MODEL ...]

Writes MODEL.onnx, MODEL.inputs.npz and MODEL.outputs.npz. Needs the `export` extra.
"""

import os
import shutil
from dataclasses import dataclass

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import suite
import torch
import transformers
from huggingface_hub import hf_hub_download

PASSAGE = """
A rabbet is a step cut along the edge of a board, so that a second board can sit in it. Joiners
use it for the backs of cabinets, for picture frames and for the planks of wooden boats. It is
quick to cut and it holds the parts square while the glue sets, but it forgives nothing: if the
step is too shallow the panel stands proud, and if it is too deep the joint rattles. So a careful
worker tries every piece dry before reaching for the glue pot.
"""


@dataclass(frozen=True)
class Recipe:
    """Where a model comes from, and how it becomes ONNX. The suite covers both of the exporters."""

    repository: str
    architecture: str
    tokens: int | None = None  # None for a model of images.
    opset: int | None = None
    dynamo: bool = True
    external_data: bool = False
    published_as_onnx: str | None = None


IMAGES, LANGUAGE = "AutoModelForImageClassification", "AutoModelForCausalLM"
RECIPES = {
    "minilm": Recipe(
        "sentence-transformers/all-MiniLM-L6-v2",
        "AutoModel",
        tokens=128,
        published_as_onnx="Xenova/all-MiniLM-L6-v2",
    ),
    "distilbert": Recipe("distilbert/distilbert-base-uncased", "AutoModel", tokens=128, opset=18),
    "resnet18": Recipe("microsoft/resnet-18", IMAGES, opset=17, dynamo=False),
    "resnet50": Recipe("microsoft/resnet-50", IMAGES, opset=17, dynamo=False),
    "vit": Recipe("google/vit-base-patch16-224", IMAGES, opset=20),
    "distilgpt2": Recipe("distilbert/distilgpt2", LANGUAGE, tokens=64, opset=18),
    "smollm2_135m": Recipe(
        "HuggingFaceTB/SmolLM2-135M-Instruct", LANGUAGE, tokens=64, opset=23, external_data=True
    ),
}


class Positional(torch.nn.Module):
    """A Hugging Face model as the exporters want it: tensors by position, and one result."""

    def __init__(self, model, input_names):
        super().__init__()
        self.model = model
        self.input_names = input_names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.input_names, tensors, strict=True)))[0]


def sample_inputs(recipe):
    if recipe.tokens is None:
        # Enlarged noise has the smooth regions of a photograph, and so similar activations.
        noise = torch.randn(1, 3, 14, 14, generator=torch.Generator().manual_seed(0))
        return {"pixel_values": torch.nn.functional.interpolate(noise, 224, mode="bicubic")}
    # The passage is too short for the encoder, which pads it and so uses its mask.
    is_encoder = recipe.architecture != LANGUAGE
    encoded = transformers.AutoTokenizer.from_pretrained(recipe.repository)(
        " ".join(PASSAGE.split()),
        max_length=recipe.tokens,
        truncation=True,
        padding="max_length" if is_encoder else False,
        return_token_type_ids=bool(recipe.published_as_onnx),
        return_tensors="pt",
    )
    return dict(encoded)


def export(name, folder):
    recipe, path = RECIPES[name], folder / f"{name}.onnx"
    options = {"use_cache": False} if recipe.architecture == LANGUAGE else {}
    pretrained = getattr(transformers, recipe.architecture).from_pretrained(
        recipe.repository, dtype=torch.float32, **options
    )
    inputs = sample_inputs(recipe)
    model = Positional(pretrained, list(inputs)).eval()
    np.savez(folder / f"{name}.inputs.npz", **{key: x.numpy() for key, x in inputs.items()})
    np.savez(folder / f"{name}.outputs.npz", output=model(*inputs.values()).numpy())
    if recipe.published_as_onnx:
        shutil.copyfile(hf_hub_download(recipe.published_as_onnx, "onnx/model.onnx"), path)
        quantised = hf_hub_download(recipe.published_as_onnx, "onnx/model_quantized.onnx")
        shutil.copyfile(quantised, folder / f"{name}_quantized.onnx")
        shutil.copyfile(folder / f"{name}.inputs.npz", folder / f"{name}_quantized.inputs.npz")
        return
    torch.onnx.export(
        model,
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["output"],
        opset_version=recipe.opset,
        dynamo=recipe.dynamo,
        external_data=recipe.external_data,
        verbose=False,
    )


def main():
    folder, names = suite.chosen_recipes(__doc__, RECIPES)
    for name in names:
        print(f"exporting {name}", flush=True)
        with torch.no_grad():
            export(name, folder)


if __name__ == "__main__":
    main()
