"""Single layers at real models' sizes, in channels-first float32 as exporters write them.

A layer is ONNX text whose results are named `y`, `y2` and so on. Its operands are given by keyword:
a shape is a float input, `Weight` a float constant, `Indices` an integer input, `Given` any other
input, and a list or an array a constant.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layer:
    body: str
    operands: dict


class Weight(tuple):
    def __new__(cls, *shape):
        return super().__new__(cls, shape)


@dataclass(frozen=True)
class Indices:
    shape: tuple[int, ...]
    stop: int


@dataclass(frozen=True)
class Given:
    array: np.ndarray


RNG = np.random.default_rng(0)
f32 = np.float32


def layer(body, **operands):
    return Layer(body, operands)


def conv(x, outputs, size, stride=1, groups=1, dilation=1, then="Identity", op="Conv"):
    rank, is_up = len(x) - 2, op == "ConvTranspose"
    pad = (size - stride) // 2 if is_up else dilation * (size - 1) // 2
    lists = f"strides={[stride] * rank}, dilations={[dilation] * rank}, pads={[pad] * 2 * rank}"
    channels = (x[1], outputs // groups) if is_up else (outputs, x[1] // groups)
    body = f"t = {op}<{lists}, group={groups}>(x, w, b) y = {then}(t)"
    return layer(body, x=x, w=Weight(*channels, *[size] * rank), b=Weight(outputs))


def pool(kind, x, size, stride, pad):
    window = f"kernel_shape=[{size}, {size}], strides=[{stride}, {stride}], pads={[pad] * 4}"
    return layer(f"y = {kind}Pool<{window}>(x)", x=x)


def resize(mode, x, factor):
    body = f'y = Resize<mode="{mode}">(x, , scales)'
    return layer(body, x=x, scales=f32([1, 1, *[factor] * (len(x) - 2)]))


def dense(rows, depth, columns, then="Identity"):
    body = f"p = MatMul(x, w) s = Add(p, b) y = {then}(s)"
    return layer(body, x=(rows, depth), w=Weight(depth, columns), b=Weight(columns))


def mlp(rows, *widths):
    names = ["x", *(f"h{i}" for i in range(len(widths) - 2)), "y"]
    steps = [
        f"p{i} = Gemm({names[i]}, w{i}, b{i}) {x} = Relu(p{i})" for i, x in enumerate(names[1:])
    ]
    weights = {f"w{i}": Weight(*widths[i : i + 2]) for i in range(len(steps))}
    biases = {f"b{i}": Weight(n) for i, n in enumerate(widths[1:])}
    return layer(" ".join(steps), x=(rows, widths[0]), **weights, **biases)


def recurrent(kind, steps, batch, width, hidden, directions=1):
    gates, way = {"LSTM": 4, "GRU": 3}[kind] * hidden, ("forward", "bidirectional")[directions - 1]
    options = f'hidden_size={hidden}, direction="{way}"' + ", linear_before_reset=1" * (
        kind == "GRU"
    )
    w, r = (Weight(directions, gates, n) for n in (width, hidden))
    operands = {"w": w, "r": r, "b": Weight(directions, 2 * gates)}
    return layer(f"y = {kind}<{options}>(x, w, r, b)", x=(steps, batch, width), **operands)


def attention(heads, queries, keys, depth):
    body = "t = Transpose<perm=[0, 1, 3, 2]>(k) p = MatMul(q, t) s = Mul(p, scale)"
    body += " w = Softmax<axis=-1>(s) y = MatMul(w, v)"
    q, k = ((1, heads, n, depth) for n in (queries, keys))
    return layer(body, q=q, k=k, v=k, scale=f32(depth**-0.5))


def concat(axis, *shapes):
    operands = {f"x{i}": shape for i, shape in enumerate(shapes)}
    return layer(f"y = Concat<axis={axis}>({', '.join(operands)})", **operands)


def transpose(x, *order):
    return layer(f"y = Transpose<perm={list(order)}>(x)", x=x)


def norm(kind, x, axis, options=""):
    return layer(f"y = {kind}{options}(x, s, b)", x=x, s=Weight(x[axis]), b=Weight(x[axis]))


def top(k, *x):
    return layer("y, y2 = TopK(x, k)", x=x, k=[k])


def boxes(count, side):
    corners, sizes = RNG.uniform(0, side * 0.8, (count, 2)), RNG.uniform(4, side * 0.2, (count, 2))
    return np.concatenate([corners, corners + sizes], 1).astype(f32)


def suppression(count, share):
    """So large a `share` of the boxes is above the threshold."""
    given = {
        "boxes": Given(boxes(count, 640)[None]),
        "scores": Given(RNG.random((1, 1, count), f32)),
    }
    limits = {"most": [300], "overlap": f32([0.5]), "least": f32([1 - share])}
    return layer("y = NonMaxSuppression(boxes, scores, most, overlap, least)", **given, **limits)


def roi_align(count, size):
    options = f"output_height={size}, output_width={size}, sampling_ratio=2, spatial_scale=0.125"
    given = {"rois": Given(boxes(count, 800)), "images": Indices((count,), 1)}
    return layer(f"y = RoiAlign<{options}>(x, rois, images)", x=(1, 256, 100, 100), **given)


def aggregate(nodes, edges, width):
    body = 'm = Gather(x, source) y = ScatterND<reduction="add">(x, target, m)'
    ends = {"source": Indices((edges,), nodes), "target": Indices((edges, 1), nodes)}
    return layer(body, x=(nodes, width), **ends)


DETECTION = {
    "first conv 3→16 /2": conv((1, 3, 640, 640), 16, 3, 2),
    "first conv 7×7 /2": conv((1, 3, 224, 224), 64, 7, 2, then="Relu"),
    "conv 16→32 /2": conv((1, 16, 320, 320), 32, 3, 2),
    "conv 64 at 80": conv((1, 64, 80, 80), 64, 3, then="Relu"),
    "conv 256 at 20": conv((1, 256, 20, 20), 256, 3, then="Relu"),
    "conv 256 at 14": conv((1, 256, 14, 14), 256, 3, then="Relu"),
    "conv 512 at 7": conv((1, 512, 7, 7), 512, 3, then="Relu"),
    "conv 128→256 /2": conv((1, 128, 40, 40), 256, 3, 2),
    "pointwise 64→256": conv((1, 64, 56, 56), 256, 1, then="Relu"),
    "pointwise 384→128": conv((1, 384, 40, 40), 128, 1),
    "pointwise 2048→512": conv((1, 2048, 7, 7), 512, 1),
    "pointwise 16→96": conv((1, 16, 112, 112), 96, 1, then="HardSwish"),
    "head 256→255": conv((1, 256, 40, 40), 255, 1, then="Sigmoid"),
    "depthwise 32 at 112": conv((1, 32, 112, 112), 32, 3, groups=32),
    "depthwise 144 /2": conv((1, 144, 56, 56), 144, 3, 2, groups=144),
    "depthwise 5×5": conv((1, 672, 14, 14), 672, 5, groups=672),
    "depthwise 7×7": conv((1, 96, 56, 56), 96, 7, groups=96),
    "depthwise, 2 filters each": conv((1, 32, 56, 56), 64, 3, groups=32),
    "conv in 32 groups": conv((1, 256, 28, 28), 256, 3, groups=32),
    "patches 16×16": layer(
        "y = Conv<strides=[16, 16]>(x, w)", x=(1, 3, 224, 224), w=Weight(768, 3, 16, 16)
    ),
    "max pool 3 /2": pool("Max", (1, 64, 112, 112), 3, 2, 1),
    "max pool 2 /2": pool("Max", (1, 64, 224, 224), 2, 2, 0),
    "max pool 5": pool("Max", (1, 128, 20, 20), 5, 1, 2),
    "average pool 3": pool("Average", (1, 192, 35, 35), 3, 1, 1),
    "global average": layer("y = GlobalAveragePool(x)", x=(1, 2048, 7, 7)),
    "squeeze and excite": layer(
        "m = GlobalAveragePool(x) a = Conv(m, u) r = Relu(a)"
        " e = Conv(r, v) g = Sigmoid(e) y = Mul(x, g)",
        x=(1, 240, 28, 28),
        u=Weight(10, 240, 1, 1),
        v=Weight(240, 10, 1, 1),
    ),
    "SiLU": layer("s = Sigmoid(x) y = Mul(x, s)", x=(1, 64, 160, 160)),
    "Mish": layer("y = Mish(x)", x=(1, 64, 104, 104)),
    "concat of channels": concat(1, (1, 128, 80, 80), (1, 64, 80, 80)),
    "concat of anchors": concat(2, (1, 144, 6400), (1, 144, 1600), (1, 144, 400)),
    "split of channels": layer("y, y2 = Split<axis=1, num_outputs=2>(x)", x=(1, 128, 80, 80)),
    "space to depth": layer("y = SpaceToDepth<blocksize=2>(x)", x=(1, 3, 640, 640)),
    "channel shuffle": transpose((1, 2, 58, 28, 28), 0, 2, 1, 3, 4),
    "nearest ×2": resize("nearest", (1, 128, 40, 40), 2),
    "softmax of box bins": layer("y = Softmax<axis=1>(x)", x=(1, 16, 4, 8400)),
    "anchors last": transpose((1, 84, 8400), 0, 2, 1),
    "best class": layer("y = ReduceMax(x, a) y2 = ArgMax<axis=2>(x)", x=(1, 8400, 80), a=[2]),
    "top 300 of 24,000": top(300, 1, 24000),
    "NMS, few boxes": suppression(8400, 0.01),
    "NMS, many boxes": suppression(2000, 0.5),
    "RoiAlign 7×7": roi_align(100, 7),
    "image to floats": layer(
        "f = Cast<to=1>(x) t = Transpose<perm=[0, 3, 1, 2]>(f) y = Div(t, most)",
        x=Given(RNG.integers(0, 256, (1, 640, 640, 3), np.uint8)),
        most=f32(255),
    ),
}
SEGMENTATION = {
    "dilated conv": conv((1, 256, 33, 33), 256, 3, dilation=6),
    "dilated conv, 18": conv((1, 320, 33, 33), 256, 3, dilation=18),
    "conv 32 at 256": conv((1, 32, 256, 256), 32, 3, then="Relu"),
    "conv to 3 channels": conv((1, 64, 128, 128), 3, 3),
    "conv to 1 channel": conv((1, 32, 25_600), 1, 7, then="Tanh"),
    "3-D conv": conv((1, 32, 16, 32, 32), 32, 3),
    "up-conv 2×2": conv((1, 128, 64, 64), 64, 2, 2, op="ConvTranspose"),
    "up-conv 4×4": conv((1, 256, 32, 32), 128, 4, 2, op="ConvTranspose"),
    "bilinear ×2": resize("linear", (1, 64, 64, 64), 2),
    "bilinear ×8": resize("linear", (1, 21, 64, 64), 8),
    "bicubic ×2": resize("cubic", (1, 3, 256, 256), 2),
    "reflecting pad": layer(
        'y = Pad<mode="reflect">(x, p)', x=(1, 64, 128, 128), p=[0, 0, 1, 1] * 2
    ),
    "constant pad": layer("y = Pad(x, p)", x=(1, 32, 112, 112), p=[0, 0, 0, 0, 0, 0, 1, 1]),
    "instance norm": norm("InstanceNormalization", (1, 64, 128, 128), 1),
    "group norm": norm("GroupNormalization", (1, 320, 64, 64), 1, "<num_groups=32>"),
    "PReLU": layer("y = PRelu(x, slope)", x=(1, 64, 112, 112), slope=Weight(64, 1, 1)),
    "pixel shuffle": layer('y = DepthToSpace<blocksize=2, mode="CRD">(x)', x=(1, 256, 64, 64)),
    "softmax of classes": layer("y = Softmax<axis=1>(x)", x=(1, 21, 256, 256)),
    "argmax of classes": layer("y = ArgMax<axis=1>(x)", x=(1, 21, 512, 512)),
    "grid sample": layer(
        "y = GridSample(x, grid)",
        x=(1, 32, 96, 96),
        grid=Given(RNG.uniform(-1, 1, (1, 96, 96, 2)).astype(f32)),
    ),
    "windows": transpose((1, 8, 7, 8, 7, 96), 0, 1, 3, 2, 4, 5),
    "masks from prototypes": layer("p = MatMul(a, b) y = Sigmoid(p)", a=(30, 32), b=(32, 25600)),
    "products of points": layer("y = MatMul(a, b)", a=(1000, 3), b=(3, 1000)),
    "sum of an image": layer("y = ReduceSum<keepdims=0>(x)", x=(1, 3, 1024, 1024)),
}
SPEECH = {
    "LSTM 256": recurrent("LSTM", 100, 1, 256, 256),
    "LSTM, both ways": recurrent("LSTM", 50, 1, 512, 256, 2),
    "LSTM, batch of 16": recurrent("LSTM", 50, 16, 128, 128),
    "LSTM, one step": recurrent("LSTM", 1, 1, 128, 128),
    "GRU 128": recurrent("GRU", 200, 1, 64, 128),
    "GRU, both ways": recurrent("GRU", 64, 4, 256, 256, 2),
    "conv of mel frames": conv((1, 80, 3000), 384, 3, then="Gelu"),
    "conv of a waveform": conv((1, 1, 48000), 512, 10, 5),
    "1-D conv /2": conv((1, 512, 1600), 512, 3, 2),
    "1-D dilated conv": conv((1, 64, 16000), 64, 7, dilation=3, then="LeakyRelu"),
    "1-D depthwise 31": conv((1, 256, 500), 256, 31, groups=256),
    "1-D up-conv ×8": conv((1, 256, 200), 128, 16, 8, op="ConvTranspose"),
    "STFT": layer(
        "y = STFT(x, step, window)", x=(1, 48000, 1), step=np.int64(160), window=Weight(512)
    ),
    "log of a spectrum": layer(
        "p = Mul(x, x) q = Add(p, tiny) y = Log(q)", x=(1, 257, 3000), tiny=f32(1e-6)
    ),
    "snake": layer(
        "a = Mul(x, s) t = Sin(a) q = Mul(t, t) y = Add(x, q)", x=(1, 128, 8000), s=Weight(128, 1)
    ),
    "mirrored waveform": layer('y = Pad<mode="reflect">(x, p)', x=(1, 480_000), p=[0, 200] * 2),
    "angle of a spectrum": layer("y = Atan(x)", x=(1, 257, 1000)),
    "power law": layer("a = Abs(x) y = Pow(a, p)", x=(1, 257, 1000), p=f32(0.3)),
    "phase": layer("y = CumSum(x, axis)", x=(1, 48000, 9), axis=np.int64(1)),
    "gated tanh": layer(
        "t = Tanh(a) s = Sigmoid(b) y = Mul(t, s)", a=(1, 192, 800), b=(1, 192, 800)
    ),
    "log softmax": layer("y = LogSoftmax(x)", x=(1, 500, 1024)),
    "attention of 1,500": attention(6, 1500, 1500, 64),
}
RECOMMENDATION = {
    "tiny MLP": mlp(1, 16, 32, 4),
    "MLP of 1": mlp(1, 512, 256, 128, 1),
    "MLP of 256": mlp(256, 13, 512, 256, 64),
    "embedding bag": layer(
        "e = Gather(table, ids) y = ReduceSum(e, a)",
        table=Weight(100_000, 64),
        ids=Indices((256, 20), 100_000),
        a=[1],
    ),
    "feature crosses": layer("t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(x, t)", x=(256, 27, 64)),
    "concat of features": concat(1, *[(512, 16)] * 26),
    "vector by input": layer("y = MatMul(x, m)", x=(1, 1024), m=(1024, 4096)),
    "input by vector": layer("y = MatMul(m, x)", m=(50_000, 128), x=(128, 1)),
    "top 10 of each row": top(10, 64, 10_000),
    "whole sort": top(20_000, 20_000),
    "L2 normalise": layer("y = LpNormalization(x)", x=(1000, 384)),
    "one hot": layer("y = OneHot(x, n, v)", x=Indices((1024,), 500), n=[500], v=f32([0, 1])),
}
GRAPHS = {
    "sum over edges": aggregate(10_000, 100_000, 64),
    "sum over few edges": aggregate(2708, 10_556, 16),
    "features of edges": layer(
        "y = Gather(x, ends)", x=(10_000, 128), ends=Indices((50_000,), 10_000)
    ),
    "degrees": layer(
        'y = ScatterElements<reduction="add">(x, ends, ones)',
        x=(10_000,),
        ends=Indices((200_000,), 10_000),
        ones=(200_000,),
    ),
    "thin dense": dense(20_000, 64, 16, "Relu"),
    "distances": layer(
        "d = Sub(a, b) y = ReduceSumSquare(d, last)", a=(1024, 1, 3), b=(1, 1024, 3), last=[2]
    ),
    "max over neighbours": layer("y = ReduceMax(x, last)", x=(1, 64, 1024, 20), last=[3]),
    "non-zeros": layer("m = Greater(x, least) y = NonZero(m)", x=(512, 512), least=f32(1.5)),
}
LANGUAGE = {
    "dense of 128": dense(128, 768, 3072, "Gelu"),
    "dense of 8": dense(8, 2048, 2048),
    "dense of 1": dense(1, 2048, 5632),
    "two classes": dense(4096, 768, 2),
    "top 8 of 256 experts": top(8, 512, 256),
    "logits": dense(1, 576, 49_152),
    "product of inputs": layer("y = MatMul(a, b)", a=(512, 512), b=(512, 512)),
    "attention of 128": attention(12, 128, 128, 64),
    "attention of 512": attention(12, 512, 512, 64),
    "attention of 1": attention(32, 1, 1024, 128),
    "layer norm": norm("LayerNormalization", (1, 512, 768), 2),
    "RMS norm": layer(
        "q = Mul(x, x) m = ReduceMean(q, last) r = Sqrt(m) n = Div(x, r) y = Mul(n, s)",
        x=(1, 128, 2048),
        s=Weight(2048),
        last=[2],
    ),
    "GELU": layer("y = Gelu(x)", x=(1, 128, 3072)),
    "rotary angles": layer("y = Sin(x) y2 = Cos(x)", x=(1, 2048, 64)),
    "split of heads": transpose((1, 512, 12, 64), 0, 2, 1, 3),
    "a few rows by a cache": layer("y = MatMul(a, b)", a=(8, 4, 2048), b=(8, 2048, 128)),
    "cache append": concat(2, (1, 8, 1023, 128), (1, 8, 1, 128)),
    "embedding": layer(
        "y = Gather(table, ids)", table=Weight(30_522, 384), ids=Indices((8, 128), 30_522)
    ),
    "softmax of a vocabulary": layer("y = Softmax(x)", x=(1, 152_000)),
    "argmax of a vocabulary": layer("y = ArgMax<axis=1>(x)", x=(1, 152_000)),
    "top 50 of a vocabulary": top(50, 1, 152_000),
    "running sum": layer("y = CumSum(x, axis)", x=(1, 152_000), axis=np.int64(1)),
    "mean of tokens": layer("y = ReduceMean(x, a)", x=(32, 128, 384), a=[1]),
}
LAYERS = DETECTION | SEGMENTATION | SPEECH | RECOMMENDATION | GRAPHS | LANGUAGE
