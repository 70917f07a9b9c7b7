"""The cases for every function of `rabbet.ops`. `T` is the dtype under test."""

from op_harness import ALL, BITS, FLOATS, INTEGERS, NUMBERS, SIGNED, Operand, cases

EDGES = Operand("e", "edges")
PAIRS = {"x": Operand("e1", "edges"), "y": EDGES}
SUMS = {"dtypes": NUMBERS, "ulps": 32, "floor": 1}
FLOAT_SUMS = {**SUMS, "dtypes": FLOATS}


def unary(names, **options):
    texts = [f"{name}(x)" for name in names.split()]
    return cases(*texts, x=EDGES, **options)


def binary(names, **options):
    return cases(*(f"{name}(x, y)" for name in names.split()), **PAIRS, **options)


def index(shape, dtype="int64"):
    return Operand(shape, "indices", dtype)


def mask(shape):
    return Operand(shape, dtype="bool")


def few(shape, dtype=None):
    return Operand(shape, "few", dtype)


ELEMENTWISE = [
    *unary("abs negative positive sign floor ceil trunc round relu", dtypes=NUMBERS),
    *unary("isnan isinf isfinite logical_not"),
    *unary("square", dtypes=NUMBERS, ulps=1),
    *unary("signbit", dtypes=FLOATS),
    *unary("bitwise_invert", dtypes=BITS),
    *binary("add subtract multiply", dtypes=NUMBERS, ulps=1),
    *binary("maximum minimum remainder", dtypes=NUMBERS, ulps=1),
    *binary("floor_divide", dtypes=NUMBERS, ulps=2),
    *binary("divide", dtypes=FLOATS, ulps=1),
    *binary("copysign nextafter", dtypes=FLOATS, native=True),
    *binary("equal not_equal less less_equal greater greater_equal"),
    *binary("logical_and logical_or logical_xor"),
    *binary("bitwise_and bitwise_or bitwise_xor", dtypes=BITS),
    *binary("bitwise_left_shift bitwise_right_shift", dtypes=INTEGERS),
    *cases("pow(x, y & 7)", dtypes=INTEGERS, **PAIRS),
    *cases(
        "[signbit(where(isnan(v), 1, v)) for v in (ceil(x), trunc(x), x % y, x // y)]",
        dtypes=FLOATS,
        **PAIRS,
    ),
    *cases("clip(x, 2, 8), clip(x, min=y), clip(x, max=3)", dtypes=NUMBERS, **PAIRS),
    *cases(
        "quantize(x, 0.0078125, 100)",
        expected="clip(rint(x * 128) + 100, 0, 255).astype('uint8')",
        dtypes=("float32", "float16"),
        x="nb",
    ),
    *cases(
        "dequantize(x, 0.25, 3)",
        expected="(x.astype('float32') - 3) / 4",
        dtypes=("int8", "uint8", "int16"),
        x="nb",
    ),
    *cases("where(m, x, y)", m=mask("n1"), x="b", y=""),
    *cases("where(m, x, 3), where(m, 1, x)", m=mask(""), x="nb", dtypes=NUMBERS),
    *(cases(f"astype(x, {dtype!r})", x=few("nb"), native=True)[0] for dtype in ALL),
    *cases("bitcast(x, 'uint32')", x="nb", dtypes=("float32", "int32"), native=True),
    *cases("bitcast(x, 'int16')", x="", dtypes=("float16", "bfloat16"), native=True),
]

TRANSCENDENTAL = [
    *unary("exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal erf", dtypes=FLOATS, ulps=4),
    *unary("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", dtypes=FLOATS, ulps=6),
    *unary("sigmoid", dtypes=FLOATS, ulps=32),
    *unary("silu", dtypes=FLOATS, ulps=32, floor=1e-25),
    *cases("gelu(x)", "gelu(x, approximate='tanh')", x=EDGES, dtypes=FLOATS, ulps=8, floor=1),
    *cases("gelu(x / 1024)", x="nb", dtypes=FLOATS, ulps=4),
    *binary("atan2 hypot pow", dtypes=FLOATS, ulps=4),
    *binary("logaddexp", dtypes=FLOATS, ulps=4, floor=1),
    *cases("log2(x), asinh(x), tan(x), sigmoid(x)", x="", dtypes=FLOATS, ulps=6),
    *cases("log2(x), sinh(x), hypot(x, 2)", x="nb", dtypes=FLOATS, ulps=6),
]

OPERATORS = [
    *cases("x + y, x - y, x * y, -x, +x, x.__abs__()", x="n1b", y="a1", dtypes=NUMBERS, ulps=1),
    *cases("x + 2, 2 - x, 3 * x, x // 3, x % 3, 7 // y, 7 % y", x="nb", y=few(""), **SUMS),
    *cases("x / y, 1 / x, x / 0.3, x**2, 2**x", x="nb", y="b", dtypes=FLOATS, ulps=4),
    *cases("x < y, x <= y, x > y, x >= y, x == y, x != y", x=few("nb"), y=few("")),
    *cases("1 < x, 1 >= x, 1 == x", x=few("nb"), dtypes=NUMBERS),
    *cases("x & y, x | y, x ^ y, ~x, True & x", x="nb", y="b", dtypes=BITS),
    *cases("x << 2, x >> 1, 1 << y, 64 >> y, 3 | x, 3 ^ x", x="nb", y=few("b"), dtypes=INTEGERS),
    *cases("x * x.shape[1], (b + 1) - x", x="nb", **SUMS),
    *cases("x.T, x.mT, x.reshape(a, n * b), x.reshape((-1, b)), x.astype('bool')", x="nab"),
]

CREATION = [
    *cases("zeros((n, 2), dtype=T), ones(a, dtype=T), ones((), dtype=T)"),
    *cases("full((n, b), 7, dtype=T), full_like(x, 3)", x="an", dtypes=NUMBERS),
    *cases("zeros_like(x), ones_like(x), ones_like(x, dtype='int8'), asarray(x)", x="nb"),
    *cases("asarray([[1, 0], [0, 1]], dtype=T), asarray(3), asarray(a + b), asarray(True)"),
    *cases("arange(n, dtype=T), arange(2, c + 9, 3, dtype=T), arange(5, 2)", dtypes=NUMBERS),
    *cases("arange(n, -1, -1, dtype=T), arange(-a, b, 2, dtype=T)", dtypes=SIGNED),
    *cases("arange(0.5, 3, 0.3, dtype=T)", dtypes=FLOATS, ulps=2),
    *cases(
        "linspace(-1, 2, n, dtype=T), linspace(2, 3, 1, dtype=T)",
        "linspace(0, 1, b, endpoint=False, dtype=T)",
        **FLOAT_SUMS,
    ),
    *cases("eye(n, dtype=T), eye(a, b, k=1, dtype=T), eye(b, a, k=-2, dtype=T)"),
    *cases("tril(x), triu(x, k=1), tril(x, k=b - c)", x="nbc"),
    *cases("meshgrid(x, y, z)", "meshgrid(x, y, indexing='ij')", x="n", y="a", z="2"),
]

MANIPULATION = [
    *cases(
        "reshape(x, (n * a, b)), reshape(x, -1), reshape(x, (-1, 1, a))",
        "permute_dims(x, (2, 0, -2)), moveaxis(x, 0, -1), moveaxis(x, (0, 1), (2, 0))",
        "expand_dims(x, axis=-1), squeeze(expand_dims(x, axis=(0, 2)), axis=(0, -3))",
        "flip(x), flip(x, axis=1), flip(x, axis=(-1, 0))",
        "broadcast_to(x, (2, n, a, b)), matrix_transpose(x)",
        "tile(x, (2, 1)), tile(x, (2, 1, a, 1))",
        "roll(x, 2, axis=0), roll(x, (-1, 11), axis=(1, 2)), roll(x, 3), roll(x, a, axis=-1)",
        "repeat(x, 2, axis=1), repeat(x, a), repeat(x, 0, axis=-1)",
        "pad(x, 1), pad(x, (0, 2)), pad(x, ((n, 0), (0, 0), (1, a)), constant_values=True)",
        x="nab",
    ),
    *(
        cases(f"pad(x, ((0, 0), (2, 9), (3, a)), {mode!r})", x="na1")[0]
        for mode in ("edge", "reflect", "symmetric", "wrap")
    ),
    *cases("reshape(x, (1, 1)), flip(x), tile(x, (2,)), roll(x, 1), stack([x, x])", x=""),
    *cases("broadcast_arrays(x, y)", x="n1", y="a1b"),
    *cases("concat([x, y, x]), concat([x.T, y.T], axis=-1)", x="nb", y="ab"),
    *cases("concat([x, y], axis=None)", x="nb", y="a"),
    *cases("stack([x, y], axis=1), unstack(x, axis=-1)", x="n3", y="n3"),
    *cases("split(x, 2, axis=1), split(x, [2, -2]), split(x, [2, 1, 9], -1)", x="n4"),
    *cases("one_hot(x, 4, dtype='int8', axis=1)", dtypes=INTEGERS, x=few("nb")),
    *cases("repeat(x, r, axis=0), repeat(x, [2], axis=1)", x="nb", r=few("n", "int64")),
]

INDEXING = [
    *cases(
        "x[:, 1], x[..., -1], x[:, 0, -2], x[:, a - 1]",
        "x[None, :, None], x[...], x[()], x[..., None]",
        "x[:, 1:], x[:, :-1], x[:, -2:], x[:, 1:3, 2:-1], x[:, 2:1]",
        "x[::2], x[1::2], x[::-1], x[::-3], x[:n], x[: n + 5]",
        "x[..., 3:0:-2], x[..., -2::-1], x[..., :1:-1], x[..., -a:], x[..., b // 2 :]",
        "x[:, [2, 0, -1]], x[:, [0, 1], [1, 2]], x[:, []], x[:, [[0], [1]], 2]",
        x="nab",
    ),
    *cases("x[9:], x[-9:2], x[:9], x[9::-2], x[:-9:-1], x[-9::-1]", x="5n"),
    *cases("x[()], x[None], x[...], x[True], x[False]", x=""),
    *cases(
        "x[i], x[:, i], x[i, j], x[..., j]",
        "x[i, :, j], x[:, i, j], x[1, :, j], x[i, ..., None, j], x[:, i, ..., j]",
        "x[::-1, i, 1:3], x[k], x[k, 1:, k]",
        x="abc",
        i=index("n1"),
        j=index("2", "int32"),
        k=index("", "uint8"),
    ),
    *cases("x[m], x[m, 1], x[:, k], x[:, [True, False, True]]", x="n3b", m=mask("n3"), k=mask("3")),
    *cases("take(x, i, axis=1), take(x, i), take(x, [1, -1], axis=0)", x="abc", i=index("n2")),
    *cases(
        "take_along_axis(x, i, axis=1), take_along_axis(x[:, :, :1], i, axis=1)",
        x="nab",
        i=index("n2b"),
    ),
    *cases("scatter(x, i, u), scatter(x, 1, True)", x="ab", i=index("n"), u="nb"),
    *cases("scatter(x, (i, j), u, axis=1)", x="2ab", i=index("n"), j=index("n", "int8"), u="n"),
    *(
        cases(
            f"scatter(x, i, u, axis=-1, kind={kind!r})",
            x=few("ab"),
            i=index("n"),
            u=few("an"),
            dtypes=NUMBERS,
        )[0]
        for kind in ("sum", "prod", "max", "min")
    ),
]


def updates(*keys, method="set", **operands):
    """Values that differ from place to place, and values that broadcast."""
    texts = [f"x.at[{key}].{method}(flip(x[{key}])), x.at[{key}].{method}(v)" for key in keys]
    return [
        case
        for text in texts
        for case in cases(text, expected=text.replace("x.at[", "At(x)["), v=few(""), **operands)
    ]


PICKS = {"i": index("n1"), "j": index("2", "int32"), "k": index("", "uint8")}
UPDATING = [
    *updates(
        *(":, 1", "..., -1", ":, 0, -2", ":, a - 1", "None, :, None", "...", "()", "..., None"),
        *(":, 1:", ":, :-1", ":, -2:", ":, 1:3, 2:-1", ":, 2:1", ":2, :, None, 1::2"),
        *("::2", "1::2", "::-1", "::-3", ":n", ": n + 5", "..., ::-1"),
        *("..., 3:0:-2", "..., -2::-1", "..., :1:-1", "..., -a:", "..., b // 2 :"),
        *(":, [2, 0, -1]", ":, [0, 1], [1, 2]", ":, []", ":, [[0], [1]], 2", ":, :, True"),
        x="nab",
    ),
    *updates("9:", "-9:2", "9::-2", ":-9:-1", "-9::-1", x="5n"),
    *updates("()", "None", "...", "True", "False", x=""),
    *updates(
        *("i", ":, i", "i, j", "..., j", "i, :, j", ":, i, j", "1, :, j", "i, ..., None, j"),
        *(":, i, ..., j", "::-1, i, 1:3", "k", "k, 1:, k", "None, :, j", "1:, None, j, None"),
        x="abc",
        **PICKS,
    ),
    *updates(
        *("m", ":, k", "::-1, k, 1:", ":, [True, False, True]"),
        x="n3b",
        m=mask("n3"),
        k=mask("3"),
    ),
    *(
        case
        for method in ("add", "multiply", "min", "max")
        for case in updates(
            *("...", "1:, ::2", ":, i", "i, :, j", "x > 0"),
            method=method,
            x=few("abc"),
            dtypes=NUMBERS,
            **PICKS,
        )
    ),
    *updates("None", method="add", x=few(""), dtypes=NUMBERS),
]

SEARCHING = [
    *cases(
        "argmax(x, axis=1), argmin(x, axis=-1, keepdims=True)",
        "sort(x), sort(x, axis=0, descending=True)",
        "argsort(x, axis=1), argsort(x, descending=True)",
        "top_k(x, 2), top_k(x, a, axis=1, largest=False)",
        "nonzero(x)",
        x=few("nab"),
    ),
    *cases("argmax(x), argmin(x), sort(x), argsort(x, descending=True)", x=EDGES),
    *cases("argmax(x, keepdims=True), argmin(y)", x="ab", y=""),
    *cases("unique_all(x)", "unique_values(x), unique_counts(x), unique_inverse(x)", x=few("nb")),
    *cases(
        "searchsorted(sort(x), y), searchsorted(sort(x), y, side='right')", x=few("n"), y=few("ab")
    ),
    *cases(
        "sample(x, temperature=0), sample(x, top_k=1), sample(x, top_p=0, temperature=2)",
        expected="[argmax(x, axis=-1)] * 3",
        x=few("nab"),
        dtypes=FLOATS,
    ),
    *cases("searchsorted(x, x, sorter=argsort(x))", x=EDGES),
]

STATISTICS = [
    *cases(
        "sum(x), sum(x, axis=0), sum(x, axis=(2, 0), keepdims=True), sum(x, axis=())",
        "cumulative_sum(x, axis=0), cumulative_sum(x, axis=-1, include_initial=True)",
        x="nab",
        **{**SUMS, "dtypes": ALL},
    ),
    *cases("sum(x, axis=1, dtype=T), prod(x, axis=0), prod(x, axis=-1, dtype=T)", x="nb", **SUMS),
    *cases("cumulative_prod(x), cumulative_prod(x, include_initial=True)", x="n", **SUMS),
    *cases("max(x, axis=1), min(x, axis=(1, 2), keepdims=True)", x="nab"),
    *cases("max(x), min(x)", x=EDGES),
    *cases("sum(x), max(x), all(x), cumulative_sum(x)", x=""),
    *cases(
        "all(x), any(x), all(x, axis=1), any(x, axis=0), count_nonzero(x, axis=-1)", x=few("nb")
    ),
    *cases(
        "mean(x), mean(x, axis=0), mean(x, axis=-1, keepdims=True)",
        "var(x, axis=0), var(x, axis=(1, 2), correction=1), std(x), std(x, axis=1, correction=1)",
        x="nab",
        **FLOAT_SUMS,
    ),
    *cases("diff(x), diff(x, axis=0, prepend=x[:, :1].T @ x)", x=few("ab"), dtypes=SIGNED),
    *cases("diff(x, n=2), diff(x, append=y), diff(x, n=0)", x=few("nb"), y=few("")),
]

LINEAR_ALGEBRA = [
    *cases("x @ y, x @ v, v @ y, v @ v, x @ y[None]", x="nab", y="bc", v="b", **SUMS),
    *cases("matmul(x, y), x[0, 0] @ y, x[0, 0, 0] @ y", x="21ab", y="nbc", **SUMS),
    *cases("x @ y", x="an", y="nb", **SUMS),
    *cases(
        "tensordot(x, y), tensordot(x, y, axes=([2], [1])), tensordot(x[:, 0], y[0], axes=0)",
        x="nab",
        y="ab2",
        **SUMS,
    ),
    *cases("vecdot(x, y), vecdot(x, y, axis=-2), outer(y[0], y[:, 0])", x="nab", y="ab", **SUMS),
    *cases(
        "diagonal(x), diagonal(y, offset=1), diagonal(y, offset=-2), diagonal(y, offset=9)",
        x="nbb",
        y="34",
    ),
    *cases("trace(x), trace(x, offset=-1)", x="nbb", **SUMS),
    *cases(
        "einsum('nab,nbc->nac', x, y), einsum('nab,nbc->cn', x, y)",
        "einsum('...ab,...bc', x, y), einsum('nab,bb,nbc->ac', x, z, y)",
        "einsum('ii', z), einsum('ii->i', z), einsum('ji', z), einsum('a...->...a', x)",
        "einsum('i,j->ij', z[0], z[1]), einsum('ij,ij->i', z, z[:1]), einsum(',i', z[0, 0], z[1])",
        x=few("nab"),
        y=few("nbc"),
        z=few("bb"),
        **SUMS,
    ),
]

NEURAL = [
    *cases(
        "softmax(x), softmax(x, axis=0)",
        "log_softmax(x), log_softmax(x * 64, axis=1)",
        "layer_norm(x, w, v), layer_norm(x, axis=1, eps=0.1)",
        "rms_norm(x, w), rms_norm(x, axis=-2)",
        x="nab",
        w="b",
        v="b",
        **FLOAT_SUMS,
    ),
    *cases(
        "attention(q, k, v)",
        "attention(q, k, v, causal=True, scale=0.3), attention(k, q[:, :2], q[:, 2:], causal=True)",
        "attention(q, k, v, m)",
        "attention(q, k, v, bias, causal=True)",
        q="n4a8",
        k="n2b8",
        v="n2b6",
        m=mask("n1a1"),
        bias="ab",
        **FLOAT_SUMS,
    ),
    *cases(
        "attention(q, k, k), attention(q[None], k[None], k[None])",
        q="ac",
        k="bc",
        **{**FLOAT_SUMS, "floor": 2},
    ),
    *cases("attention(q, k, k, m)", q="2n2a4", k="1b4", m=mask("b"), **FLOAT_SUMS),
]

WINDOWS = [
    *cases(
        "conv(x, w, v, padding=1)",
        "conv(x, w, stride=(2, 1), dilation=(1, 2), padding=((0, 1), 2))",
        "conv(x, w[:, :2], groups=2, padding='same', stride=2)",
        "conv(x[..., 0], w[..., 0], padding='valid')",
        "conv_transpose(x, w.reshape(4, 6, 3, 2), v, stride=2, padding=1, output_padding=1)",
        "conv_transpose(x, w[:4], groups=2, dilation=2, padding=(5, 0), stride=(3, 1))",
        x=few("n4bc"),
        w=few("6432"),
        v=few("6"),
        **SUMS,
    ),
    *cases("conv(x, w, padding=1, groups=2)", x="n2abc", w="21323", **FLOAT_SUMS),
    *cases(
        "max_pool(x, 2), max_pool(x, 3, stride=2, padding=1)",
        "max_pool(x, (2, 3), stride=(3, 2), dilation=(2, 1), padding=1, ceil_mode=True)",
        "max_pool(x[..., 0], 3, stride=1, padding='same')",
        x="nabc",
    ),
    *cases(
        "avg_pool(x, 2), avg_pool(x, 3, stride=2, padding=1)",
        "avg_pool(x, 3, stride=1, padding='same', count_include_pad=False)",
        "avg_pool(x, (2, 4), stride=3, padding=1, ceil_mode=True)",
        x="nabc",
        **FLOAT_SUMS,
    ),
]

CONTROL = [
    *cases(
        "cond(any(x > y), lambda: (x, y), lambda: (flip(x), y))",
        "cond(y != y, lambda v: v, lambda v: cond(y == y, flip, zeros_like, v), x)",
        "while_loop(lambda i, v: i < b, lambda i, v: (i + 1, roll(v, 1, axis=1)), (0, x))",
        "while_loop(lambda v: y != y, flip, x)",
        "function(lambda v, k: (roll(v, k), flip(v)))(x, 2)",
        x="nb",
        y="",
    ),
    *cases(
        "scan(lambda c, r: (r, c), y, x)",
        "scan(lambda c, r: ((c[1], r[0]), (r[1][:2], c[0])), (y, y), (x, flip(x)), reverse=True)",
        "scan(lambda c, r: (roll(c, 1), None), y, length=n)[0]",
        "scan(lambda c, r: (c + 1, where(c > 1, y, flip(y))), 0, None, a)",
        "scan(lambda c, r: (None, scan(lambda c, e: (e, c), r[0], r)[1]), None, x, n)[1]",
        x="nb",
        y="b",
    ),
    *cases(
        "while_loop(lambda i, t: i < a, lambda i, t: (i + 1, t + sum(x[x > x[i]])), (0, sum(x)))",
        x=few("a"),
        dtypes=NUMBERS,
    ),
]

TABLES = {
    "elementwise": ELEMENTWISE,
    "transcendental": TRANSCENDENTAL,
    "operators": OPERATORS,
    "creation": CREATION,
    "manipulation": MANIPULATION,
    "indexing": INDEXING,
    "updating": UPDATING,
    "searching": SEARCHING,
    "statistics": STATISTICS,
    "linear_algebra": LINEAR_ALGEBRA,
    "neural": NEURAL,
    "windows": WINDOWS,
    "control": CONTROL,
}
