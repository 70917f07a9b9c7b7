"""Networks in the shapes of MiniLM and ResNet-50, written once for Rabbet, NumPy and PyTorch.

Each takes `f`, the operations of one of those, and its `Weights`, and returns the forward function.
"""

import math

RELU_GAIN = math.sqrt(2)


def minilm(f, weights, *, words, length, width, heads, layers):
    def linear(inputs, outputs):
        weight, bias = weights.layer((outputs, inputs))
        return lambda x: f.linear(x, weight, bias)

    def norm():
        scale, bias = weights.normal((width,), 0.1, mean=1.0), weights.normal((width,), 0.1)
        return lambda x: f.layer_norm(x, scale, bias)

    def layer():
        query, key, value, mix = (linear(width, width) for _ in range(4))
        up, down = linear(width, 4 * width), linear(4 * width, width)
        first_norm, second_norm = norm(), norm()

        def by_head(x):
            return f.permute(f.reshape(x, (-1, length, heads, width // heads)), (0, 2, 1, 3))

        def forward(x, mask):
            seen = f.attention(by_head(query(x)), by_head(key(x)), by_head(value(x)), mask, False)
            x = first_norm(x + mix(f.reshape(f.permute(seen, (0, 2, 1, 3)), x.shape)))
            return second_norm(x + down(f.gelu(up(x))))

        return forward

    table, positions = weights.normal((words, width), 0.1), weights.normal((length, width), 0.1)
    first, stack = norm(), [layer() for _ in range(layers)]

    def forward(ids, mask):
        x = first(f.look_up(table, ids) + positions)
        for step in stack:
            x = step(x, mask)
        return x

    return forward


def resnet(f, weights, *, width, depths, classes):
    """Batch normalisation is already folded into the convolutions, as exporters leave it."""

    def conv(inputs, outputs, size, stride=1, gain=RELU_GAIN):
        weight, bias = weights.layer((outputs, inputs, size, size), gain)
        return lambda x: f.conv(x, weight, bias, stride, size // 2)

    def bottleneck(inputs, inner, stride):
        first, second = conv(inputs, inner, 1), conv(inner, inner, 3, stride)
        third = conv(inner, 4 * inner, 1, gain=0.5)
        shortcut = conv(inputs, 4 * inner, 1, stride, 1.0) if inputs != 4 * inner else None

        def forward(x):
            residual = third(f.relu(second(f.relu(first(x)))))
            return f.relu(residual + (x if shortcut is None else shortcut(x)))

        return forward

    stem, blocks, channels = conv(3, width, 7, 2), [], width
    for stage, depth in enumerate(depths):
        for position in range(depth):
            inner = width << stage
            blocks.append(bottleneck(channels, inner, 2 if stage and not position else 1))
            channels = 4 * inner
    weight, bias = weights.layer((classes, channels))

    def forward(image):
        x = f.max_pool(f.relu(stem(image)), 3, 2, 1)
        for block in blocks:
            x = block(x)
        # The mean would hide a wrong row of pixels, so the features are an output too.
        return f.linear(f.mean(x, (2, 3)), weight, bias), f.permute(x, (0, 2, 3, 1))

    return forward
