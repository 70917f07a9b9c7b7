"""Export models of other kinds than the benchmark's, through both of PyTorch's exporters.

    python bench/export_zoo.py FOLDER [MODEL ...]

Writes MODEL.onnx (from torch.export) and MODEL_traced.onnx (from TorchScript), with dimensions
free where users would leave them so. Beside each go .inputs.npz, at the traced sizes, and
.other.npz, at different ones. `bench/check_zoo.py` checks them, and `bench/race.py` races them.
"""

import os
import re
from dataclasses import dataclass

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import safetensors.torch
import suite
import torch
import transformers
from huggingface_hub import hf_hub_download


@dataclass(frozen=True)
class Recipe:
    """A model, and a function from the sizes of its free dimensions to its inputs."""

    model: torch.nn.Module
    inputs: dict  # By name: (a function from a shape to a tensor, the shape with names in it).
    outputs: tuple
    sizes: dict
    other_sizes: dict

    def sample(self, sizes):
        return {
            name: make([sizes.get(extent, extent) for extent in shape])
            for name, (make, shape) in self.inputs.items()
        }

    def free_axes(self):
        return {
            name: {axis: extent for axis, extent in enumerate(shape) if extent in self.sizes}
            for name, (_, shape) in self.inputs.items()
        }


def noise(shape):
    return torch.randn(shape)


def image(shape):
    """Enlarged noise has the smooth regions of a photograph, and so similar activations."""
    return torch.nn.functional.interpolate(noise([*shape[:2], 14, 14]), shape[2:], mode="bicubic")


def tokens(shape):
    return torch.randint(100, 20000, shape)


def mask(shape):
    """Ones, but for the end of the last row."""
    ones = torch.ones(shape, dtype=torch.int64)
    ones[-1, ..., shape[-1] - shape[-1] // 5 :] = 0
    return ones


def pretrained(architecture, repository, **options):
    return architecture.from_pretrained(repository, dtype=torch.float32, **options)


def whisper():
    return Recipe(
        pretrained(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny", use_cache=False),
        {
            "input_features": (noise, ("batch", 80, 3000)),
            "decoder_input_ids": (tokens, ("batch", "length")),
            # Without a mask the model uses torch.diff, which TorchScript cannot export.
            "decoder_attention_mask": (mask, ("batch", "length")),
        },
        ("logits",),
        {"batch": 1, "length": 16},
        {"batch": 2, "length": 1},
    )


def wav2vec2():
    return Recipe(
        pretrained(transformers.AutoModelForCTC, "facebook/wav2vec2-base-960h"),
        {"input_values": (noise, ("batch", "samples"))},
        ("logits",),
        {"batch": 1, "samples": 32000},
        {"batch": 2, "samples": 7777},
    )


def t5():
    return Recipe(
        pretrained(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", use_cache=False),
        {
            "input_ids": (tokens, ("batch", "source")),
            "attention_mask": (mask, ("batch", "source")),
            "decoder_input_ids": (tokens, ("batch", "target")),
        },
        ("logits",),
        {"batch": 1, "source": 64, "target": 16},
        {"batch": 2, "source": 141, "target": 1},
    )


# The checkpoint's backbone is timm's ResNet. These name its weights as in transformers' own.
RESNET_NAMES = (
    (r"^conv1", "embedder.embedder.convolution"),
    (r"^bn1", "embedder.embedder.normalization"),
    (r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers"),
    (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
    (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
)


def detr():
    repository, prefix = "facebook/detr-resnet-50", "model.backbone.conv_encoder.model."
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(out_features=["stage4"]), num_labels=91
    )
    model = pretrained(transformers.AutoModelForObjectDetection, repository, config=config)
    weights = safetensors.torch.load_file(hf_hub_download(repository, "model.safetensors"))
    backbone = {}
    for key, weight in weights.items():
        if key.startswith(prefix):
            name = key.removeprefix(prefix)
            for pattern, replacement in RESNET_NAMES:
                name = re.sub(pattern, replacement, name)
            backbone[name] = weight
    model.model.backbone.model.load_state_dict(backbone)
    return Recipe(
        model,
        {
            "pixel_values": (image, ("batch", 3, "height", "width")),
            "pixel_mask": (mask, ("batch", "height", "width")),
        },
        ("logits", "pred_boxes"),
        {"batch": 1, "height": 256, "width": 320},
        {"batch": 2, "height": 131, "width": 97},
    )


def dinov2():
    return Recipe(
        pretrained(transformers.AutoModel, "facebook/dinov2-small"),
        {"pixel_values": (image, ("batch", 3, "height", "width"))},
        ("last_hidden_state",),
        {"batch": 1, "height": 224, "width": 224},
        {"batch": 2, "height": 98, "width": 145},
    )


def untrained_classifier(model):
    """With random weights, and the statistics that these give."""
    for layer in model.eval().modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
            layer.train().momentum = 1.0
    model(image([4, 3, 128, 128]))
    inputs = {"pixel_values": (image, ("batch", 3, 224, 224))}
    return Recipe(model, inputs, ("logits",), {"batch": 1}, {"batch": 3})


def efficientnet():
    b0 = transformers.EfficientNetConfig(
        width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, num_labels=1000
    )
    return untrained_classifier(transformers.EfficientNetForImageClassification(b0))


def mobilenet():
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    return untrained_classifier(transformers.MobileNetV2ForImageClassification(config))


RECIPES = {
    make.__name__: make for make in (efficientnet, mobilenet, whisper, t5, wav2vec2, detr, dinov2)
}


class Positional(torch.nn.Module):
    """A Hugging Face model as the exporters want it: tensors by position, in and out."""

    def __init__(self, recipe):
        super().__init__()
        self.model = recipe.model
        self.input_names, self.output_names = list(recipe.inputs), recipe.outputs

    def forward(self, *tensors):
        results = self.model(**dict(zip(self.input_names, tensors, strict=True)))
        return tuple(results[name] for name in self.output_names)


def export(recipe, path, dynamo):
    for suffix, sizes in ((".inputs.npz", recipe.sizes), (".other.npz", recipe.other_sizes)):
        np.savez(path.with_suffix(suffix), **recipe.sample(sizes))
    if dynamo:
        # This exporter would fix a dimension that is 1 in the sample.
        sizes = {name: max(size, 2) for name, size in recipe.sizes.items()}
        options = {"dynamic_shapes": (tuple(recipe.free_axes().values()),), "opset_version": 20}
    else:
        sizes, options = recipe.sizes, {"dynamic_axes": recipe.free_axes(), "opset_version": 17}
    torch.onnx.export(
        Positional(recipe).eval(),
        tuple(recipe.sample(sizes).values()),
        path,
        input_names=list(recipe.inputs),
        output_names=list(recipe.outputs),
        dynamo=dynamo,
        external_data=False,
        verbose=False,
        **options,
    )


def main():
    folder, names = suite.chosen_recipes(__doc__, RECIPES)
    for name in names:
        print(f"exporting {name}", flush=True)
        torch.manual_seed(0)
        with torch.no_grad():
            recipe = RECIPES[name]()
            export(recipe, folder / f"{name}_traced.onnx", dynamo=False)
            export(recipe, folder / f"{name}.onnx", dynamo=True)


if __name__ == "__main__":
    main()
