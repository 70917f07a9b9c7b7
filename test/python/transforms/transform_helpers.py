"""Arrays, the interpreter, and PyTorch's gradients."""

import numpy as np
import torch

import rabbet
from rabbet._graph.pytree import flatten


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.standard_normal(shape)) for shape in shapes]


def evaluate(f, *arrays):
    """`f` on arrays, in the reference interpreter."""
    with rabbet.Graph() as graph:
        inputs = {f"x{i}": np.asarray(x) for i, x in enumerate(arrays)}
        leaves, structure = flatten(
            f(*(graph.input(k, x.shape, x.dtype) for k, x in inputs.items()))
        )
        for position, leaf in enumerate(leaves):
            graph.output(f"y{position}", leaf)
    return structure.fill(graph.evaluate(inputs).values())


def torch_gradients(f, *arrays):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    gradients = torch.autograd.grad(f(*tensors), tensors, materialize_grads=True)
    return tuple(gradient.numpy() for gradient in gradients)


def assert_close(actual, expected, tolerance=1e-10):
    """Each array is within `tolerance` of the largest element that is expected of it."""
    (found, structure), (wanted, outline) = flatten(actual), flatten(expected)
    assert structure.matches(outline)
    for a, b in zip(found, wanted, strict=True):
        assert np.shape(a) == np.shape(b)
        slack = tolerance * np.abs(b).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=slack, equal_nan=False)
