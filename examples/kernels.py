"""Five kernels of one's own, each from one source for the CPU and the GPU.

    python examples/kernels.py

checks each against NumPy, on the CPU and on the GPU simulator.
"""

import math

import numpy as np

from rabbet import kernel, ops


def wide(x):
    """A product of widened halves still runs on tensor cores, and its sums stay float32."""
    return x.astype("float32")


@kernel.define("(m, k), (k, n) -> (m, n)")
def matmul(a, b, out):
    for i, j in kernel.tiles(*out.shape):
        total = kernel.local((i.size, j.size), "float32")
        for k in kernel.steps(a.shape[1]):
            total[...] += wide(a[i, k]) @ wide(b[k, j])
        out[i, j] = total[...].astype(out.dtype)


@kernel.define("(m, k), (k, n) -> (m, n)")
def distances(a, b, out):
    """The L1 distance of each row of `a` from each column of `b`."""
    for i, j in kernel.tiles(*out.shape):
        total = kernel.local((i.size, j.size), out.dtype)
        for k in kernel.steps(a.shape[1]):
            total[...] += ops.sum(ops.abs(a[i, k][:, :, None] - b[k, j]), axis=1)
        out[i, j] = total[...]


@kernel.define("(h, n, d), (h, n, d), (h, n, d) -> (h, n, d)")
def flash_attention(q, k, v, out):
    """Causal attention with an online softmax: no more than a tile of scores ever exists."""
    heads, length, depth = q.shape
    scale = 1 / ops.sqrt(ops.asarray(depth, dtype="float32"))
    for h, i in kernel.tiles(heads, length, size=(1, None)):
        queries = q[h.start, i]
        top, total = kernel.local((i.size, 1)), kernel.local((i.size, 1))
        weighted = kernel.local((i.size, depth))
        top[...] = -math.inf
        for j in kernel.steps(i.stop):
            scores = wide(queries) @ wide(k[h.start, j]).T * scale
            scores = ops.where(j.indices <= i.indices[:, None], scores, -math.inf)
            new_top = ops.maximum(top[...], ops.max(scores, axis=1, keepdims=True))
            weights, decay = ops.exp(scores - new_top), ops.exp(top[...] - new_top)
            total[...] = total[...] * decay + ops.sum(weights, axis=1, keepdims=True)
            values = wide(weights.astype(v.dtype)) @ wide(v[h.start, j])
            weighted[...] = weighted[...] * decay + values
            top[...] = new_top
        out[h.start, i] = (weighted[...] / total[...]).astype(out.dtype)


@kernel.define("(l, d), (l, d), (d, n), (l, n), (l, n) -> (l, d)")
def selective_scan(x, delta, a, b, c, y):
    """Mamba's recurrence. Each channel carries `n` numbers: nothing of size l × d × n exists."""
    for d in kernel.tiles(x.shape[1]):
        rates = a[d].T
        state = kernel.local(rates.shape, y.dtype)
        for t in kernel.range(x.shape[0]):
            step = delta[t, d]
            state[...] = ops.exp(step * rates) * state[...] + b[t][:, None] * (step * x[t, d])
            y[t, d] = ops.sum(state[...] * c[t][:, None], axis=0)


@kernel.define("(n, 3), (n), (n, 3) -> (n, 3)", updates="velocity")
def n_body_step(position, mass, velocity, moved, *, dt=0.01, softening=0.1):
    """The new positions, and the velocities, which are updated in place."""
    for i in kernel.tiles(mass.shape[0]):
        mine = position[i]
        pull = kernel.local((i.size, 3), moved.dtype)
        for j in kernel.steps(mass.shape[0]):
            apart = position[j] - mine[:, None]
            squared = ops.sum(apart * apart, axis=2) + softening**2
            strength = mass[j] / (squared * ops.sqrt(squared))
            pull[...] += ops.sum(apart * strength[:, :, None], axis=1)
        velocity[i] += dt * pull[...]
        moved[i] = mine + dt * velocity[i]


def attention_in_numpy(q, k, v):
    scores = q @ k.transpose(0, 2, 1) / math.sqrt(q.shape[2])
    scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return weights / weights.sum(axis=2, keepdims=True) @ v


def scan_in_numpy(x, delta, a, b, c):
    state, y = np.zeros_like(a), np.zeros_like(x)
    for t in range(len(x)):
        state = np.exp(delta[t][:, None] * a) * state + np.outer(delta[t] * x[t], b[t])
        y[t] = state @ c[t]
    return y


def n_body_in_numpy(position, mass, velocity, *, dt=0.01, softening=0.1):
    apart = position - position[:, None]
    strength = mass * ((apart**2).sum(axis=2) + softening**2) ** -1.5
    velocity = velocity + dt * (apart * strength[:, :, None]).sum(axis=1)
    return position + dt * velocity, velocity


def main():
    def decaying(x, delta, a, b, c):
        return x, np.abs(delta), -np.abs(a), b, c

    checks = [
        (matmul, np.matmul, {}),
        (distances, lambda a, b: np.abs(a[:, :, None] - b).sum(axis=1), {}),
        (flash_attention, attention_in_numpy, {"shapes": {"h": 2, "d": 64}}),
        (selective_scan, scan_in_numpy, {"shapes": {"n": 16}, "inputs": decaying}),
        (n_body_step, n_body_in_numpy, {}),
    ]
    for each, reference, options in checks:
        kernel.check(each, reference, **options)
        print(f"{each.__name__} agrees with NumPy, on the CPU and on the simulator")


if __name__ == "__main__":
    main()
