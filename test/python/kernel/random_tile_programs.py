"""Seeded random kernels, whose results do not depend on the sizes of their tiles.

All values are small integers, so any order of summing gives the same bits.
"""

import random

import numpy as np

import rabbet
from rabbet import kernel, ops

_LIMIT = 5


def small(x):
    return ops.clip(x, -_LIMIT, _LIMIT)


class Body:
    """Builds tiles of the shape that some axes give. An axis is a letter, with its tile."""

    def __init__(self, seed, buffers, dtype):
        self.random, self.buffers, self.dtype = random.Random(seed), buffers, dtype

    def leaf(self, axes, live):
        pick, names = self.random.choice, "".join(axes)
        reusable = [x for x in live if set(x[0]) <= set(names)]
        if reusable and self.random.random() < 0.5:
            own, value = pick(reusable)
            value = value[...]
        elif self.random.random() < 0.15 and axes:
            own = pick(names)
            value = (axes[own].indices % 3).astype(self.dtype)
        else:
            own = pick([x for x in self.buffers if set(x) <= set(names)])
            value = self.buffers[own][tuple(axes[letter] for letter in own)]
        order = sorted(range(len(own)), key=lambda axis: names.index(own[axis]))
        shape = [axes[letter].size if letter in own else 1 for letter in names]
        value = ops.reshape(ops.permute_dims(value, order), shape)
        return ops.broadcast_to(value, [tile.size for tile in axes.values()])

    def tile(self, axes, live, depth=2):
        if depth == 0 or self.random.random() < 0.25:
            return self.leaf(axes, live)
        a, b = (self.tile(axes, live, depth - 1) for _ in range(2))
        forms = [
            lambda: a + b,
            lambda: a * b,
            lambda: ops.maximum(a, b) - 1,
            lambda: ops.where(a > b, a, -b),
            lambda: ops.floor(ops.sqrt(ops.abs(a) + 0.5)) if "float" in self.dtype else a // 2,
            lambda: ops.flip(ops.flip(a, axis=-1) + 1, axis=-1),
            lambda: ops.concat([a[..., :1], a[..., 1:]], axis=-1).reshape(a.shape) - b,
        ]
        return small(self.random.choice(forms)())

    def summed(self, rows, columns, depth, live):
        """A sum over the tile `depth`, for each of `rows` and `columns`."""
        form = self.random.choice(["product", "product", "turned", "middle", "last"])
        if form in ("middle", "last"):
            axes = rows | depth | columns if form == "middle" else rows | columns | depth
            return ops.sum(
                self.tile(axes, live, 1), axis=1 if form == "middle" else 2, dtype=self.dtype
            )
        left = self.tile(rows | depth, live, self.random.randrange(3))
        if form == "turned":
            return left @ self.tile(columns | depth, live, self.random.randrange(2)).T
        return left @ self.tile(depth | columns, live, self.random.randrange(2))


def random_kernel(seed, dtype):
    @kernel.define(
        "(i, k), (k, j), (j, k), (i, j), (i), (j), (k), (i, j) -> (i, j), (i)", updates="state"
    )
    def program(ik, kj, jk, ij, i_, j_, k_, state, out, rows):
        named = {"ik": ik, "kj": kj, "jk": jk, "ij": ij, "i": i_, "j": j_, "k": k_}
        body = Body(seed, named, dtype)
        pick, chance = body.random.choice, body.random.random
        size = iter(body.random.sample([None, None, None, None, 1, 7, 16, 20, 32], 3)).__next__
        is_nested = chance() < 0.5

        for i in kernel.tiles(out.shape[0], size=size()):
            top = kernel.local((i.size,), dtype) if is_nested else None
            before = [("i", body.tile({"i": i}, []))]
            for j in (kernel.steps if is_nested else kernel.tiles)(out.shape[1], size=size()):
                axes = {"i": i, "j": j}
                total, other = (kernel.local((i.size, j.size), dtype) for _ in range(2))
                other[...] = body.tile(axes, before)
                live = [*before, ("ij", other[...]), ("j", body.tile({"j": j}, []))]
                best = kernel.local((i.size,), dtype)
                for k in kernel.steps(ik.shape[1], size=size()):
                    near = [*live, ("ik", body.tile({"i": i, "k": k}, live))]
                    for _ in range(body.random.randint(1, 2)):
                        total[...] += body.summed({"i": i}, {"j": j}, {"k": k}, near)
                    if chance() < 0.5:
                        values = body.tile({"i": i, "k": k}, near)
                        best[...] = ops.maximum(best[...], ops.max(values, axis=1))
                    if chance() < 0.3:
                        other[...] = body.tile(axes, live)
                total[...] = small(total[...])
                old = [*live, ("ij", total), ("ij", total[...]), ("ij", other), ("i", best)]
                for target in (pick([total, other]) for _ in range(body.random.randrange(3))):
                    target[...] = body.tile(axes, old)
                if chance() < 0.3:
                    total[...] = ops.flip(total[...], axis=0)
                    total[...] = ops.flip(total[...], axis=0)
                if chance() < 0.3:
                    for t in kernel.range(i.size):
                        other[t] += total[t]
                if chance() < 0.5:
                    out[i, j] = body.tile(axes, old) + total[...]
                else:
                    out[i, j] += total[...]
                if chance() < 0.7:
                    state[i, j] -= body.tile(axes, old)
                if is_nested:
                    top[...] += ops.sum(small(body.tile(axes, old)), axis=1, dtype=dtype)
            if is_nested:
                rows[i] = top[...]

    return program


def random_graph(seed):
    """A graph around a random kernel, and two sets of inputs for it."""
    choose, arrays = random.Random(seed), np.random.default_rng(seed)
    dtype = choose.choice(["float32", "float32", "float16", "float64", "int32"])
    lengths = [1, 2, 7, 16, 31, 32, 40, 70]
    extents = {name: choose.choice([name, name, *choose.sample(lengths, 2)]) for name in "ijk"}
    names = ["ik", "kj", "jk", "ij", "i", "j", "k", "ij"]

    graph = rabbet.Graph()
    given = [
        graph.input(f"x{n}", [extents[x] for x in axes], dtype) for n, axes in enumerate(names)
    ]
    fused = [choose.choice([x, x, small(x * 2), -x]) for x in given]
    out, rows, state = random_kernel(seed, dtype)(*fused)
    graph.output("out", choose.choice([out, ops.maximum(out, given[3]), out.T]))
    graph.output("rows", choose.choice([rows, rows + given[4]]))
    if choose.random() < 0.8:
        graph.output("state", state)

    def inputs():
        sizes = {x: n if isinstance(n, int) else choose.choice(lengths) for x, n in extents.items()}
        shapes = ([sizes[x] for x in axes] for axes in names)
        return {f"x{n}": arrays.integers(-2, 3, s).astype(dtype) for n, s in enumerate(shapes)}

    return graph, [inputs(), inputs()]
