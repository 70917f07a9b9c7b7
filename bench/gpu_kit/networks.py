"""Cases that are real ONNX files. Packing records their weights' seeds and their references."""

import dataclasses
from collections.abc import Callable

import formats
import numpy as np

# Errors add up through a network.
ALLOWANCE = 5


@dataclasses.dataclass(frozen=True)
class Network:
    """`draw(generator, *sizes)` makes the inputs of a call.

    The calls of `checked` sizes are checked, and the first is the one that is replayed or repeated.
    The other `races` of whole calls take their sizes from `vary(generator, pattern, count)`.
    `shapes` fixes dimensions for the compiler. With `shows_features`, what is pooled at the end is
    an output too, since the mean would hide a wrong row of pixels. `state` and `weights` are the
    compiler's options; a network with `state` runs in a session.
    """

    title: str
    precision: str
    file: str
    draw: Callable
    checked: tuple[tuple[int, ...], ...]
    races: tuple[str, ...]
    vary: Callable | None = None
    shapes: tuple[tuple[str, int], ...] = ()
    shows_features: bool = False
    keeps_cache: bool = False
    state: str | None = None
    weights: str | None = None

    library, flops, is_memory_bound = "eager", 0, False

    @property
    def name(self):
        return f"{self.title}-{self.precision}"

    @property
    def dtype(self):
        return self.precision

    @property
    def tolerance(self):
        return formats.TOLERANCES[self.precision] * ALLOWANCE

    def inputs(self, sizes):
        # Unlike default_rng, it is the same in every NumPy, and so where the references were made.
        return self.draw(np.random.RandomState(sizes), *sizes)

    def timed_inputs(self, kit):
        return self.inputs(self.checked[0])

    def checked_calls(self, kit):
        record = kit.record(self.name)
        inputs = record.get("inputs") or map(self.inputs, self.checked)
        return list(zip(inputs, record["expected"], strict=True))

    def traffic(self, kit, pattern, count, seed):
        if pattern == "repeated":
            return [self.timed_inputs(kit)] * count
        generator = np.random.RandomState(seed)
        return [self.draw(generator, *sizes) for sizes in self.vary(generator, pattern, count)]

    def on_torch(self, kit, to_device):
        import torch_networks

        weights = [to_device(w.astype(self.dtype)) for w in kit.record(self.name)["weights"]]
        return getattr(torch_networks, self.file)(weights)


FIXED_RACES = ("replay", "compiled")


def sentences(generator, batch, length):
    """The last fifth of the last sentence is padding."""
    mask = np.ones((batch, length), np.int64)
    mask[-1, length - length // 5 :] = 0
    ids, types = (generator.randint(n, size=mask.shape, dtype=np.int64) for n in (30522, 2))
    return [ids, mask, types]


def minilm(precision, batch=None, length=None):
    if batch:
        shapes = (("batch_size", batch), ("sequence_length", length))
        title, checked = f"minilm-{batch}x{length}", ((batch, length),)
        return Network(title, precision, "minilm", sentences, checked, FIXED_RACES, shapes=shapes)

    def vary(generator, pattern, count):
        return [(1, generator.randint(8, 257)) for _ in range(count)]

    checked, races = ((1, 128), (3, 37), (1, 7)), ("changing", "repeated", "replay")
    return Network("minilm", precision, "minilm", sentences, checked, races, vary)


def images(generator, batch):
    """Each has a colour and blotches of its own, since noise alone averages out the same."""
    blotches = generator.normal(size=(batch, 3, 7, 7)).repeat(32, 2).repeat(32, 3)
    colours = generator.normal(size=(batch, 3, 1, 1))
    return [(colours + blotches + generator.normal(size=blotches.shape)).astype(np.float32)]


def resnet50(precision, batch=None):
    if batch:
        title, checked = f"resnet50-{batch}", ((batch,),)
        options = {"shapes": (("batch", batch),), "shows_features": True}
        return Network(title, precision, "resnet50", images, checked, FIXED_RACES, **options)

    def vary(generator, pattern, count):
        return [(generator.randint(1, 5),) for _ in range(count)]

    checked, races = ((1,), (2,)), ("changing", "repeated", "replay")
    return Network("resnet50", precision, "resnet50", images, checked, races, vary)


def tokens(generator, batch, new, past):
    ids = generator.randint(49152, size=(batch, new), dtype=np.int64)
    return [ids, *generator.normal(size=(60, batch, 3, past, 64)).astype(np.float32)]


def smollm2(precision, state=None, weights=None):
    def vary(generator, pattern, count):
        """A decode step's past is the step before's present, which takes the place of this one."""
        if pattern == "decode":
            return [(1, count // 4 + 1, 0)] + [(1, 1, 0)] * (count - 1)
        return [(1, generator.randint(8, 257), 0) for _ in range(count)]

    # ONNX Runtime's RotaryEmbedding refuses this file a larger batch.
    checked, races = ((1, 1, 77), (1, 19, 0), (1, 3, 9)), ("decode", "prefill")
    title = "-".join(filter(None, ["smollm2", state and "session", weights]))
    races += () if state else ("replay",)
    options = {"keeps_cache": True, "state": state, "weights": weights}
    return Network(title, precision, "smollm2_cached", tokens, checked, races, vary, **options)
