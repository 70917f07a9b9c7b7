"""Race a training step of MiniLM under `torch.compile`: Rabbet, Inductor and eager PyTorch.

    python bench/training.py                 the usual cases
    python bench/training.py 32x64           one shape, as batch x length
    python bench/training.py --dropout 0     which lets attention keep its fused form

A step embeds two sentences of each pair, takes a contrastive loss, finds its gradients and has
AdamW apply them. All three use the same optimiser, which is not compiled. Gradients are first
checked against eager's with dropout off, since each engine draws masks of its own.
"""

import argparse
import copy
import functools
import os
import sys

import engines
import suite

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers
from torch.nn import functional

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CASES = ("16x128", "8x32")
ENGINES = ("rabbet", "inductor", "eager")
TOLERANCE = 1e-3


class Contrastive(torch.nn.Module):
    """The loss of a batch whose two halves are pairs, as sentence encoders are trained."""

    def __init__(self, dropout):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(
            MODEL,
            add_pooling_layer=False,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
        )

    def forward(self, ids, mask):
        hidden = self.encoder(ids, mask).last_hidden_state
        pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        first, second = functional.normalize(pooled).chunk(2)
        return functional.cross_entropy(20 * first @ second.T, torch.arange(len(first)))


def batch_of(case):
    batch, length = map(int, case.split("x"))
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1000, 30000, (batch, length), generator=generator)
    lengths = torch.randint(length // 2, length + 1, (batch, 1), generator=generator)
    return ids, (torch.arange(length) < lengths).long()


def compiled(model, engine, threads):
    if engine == "eager":
        return model
    options = {"threads": threads, "fallback": False} if engine == "rabbet" else None
    return torch.compile(model, backend=engine, fullgraph=True, dynamic=False, options=options)


def gradient_error(model, inputs, threads):
    """The largest error in any gradient, over the largest element of any."""
    gradients = []
    for engine in ("rabbet", "eager"):
        loss = compiled(model.eval(), engine, threads)(*inputs)
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    error = max((ours - theirs).abs().max() for ours, theirs in zip(*gradients, strict=True))
    return float(error / max(gradient.abs().max() for gradient in gradients[1]))


def step(model, optimiser, inputs):
    model(*inputs).backward()
    optimiser.step()
    optimiser.zero_grad()


def race(model, inputs, arguments):
    calls = {}
    for engine in ENGINES:
        own = copy.deepcopy(model).train()
        optimiser = torch.optim.AdamW(own.parameters(), lr=1e-6, fused=True)
        fast = compiled(own, engine, arguments.threads)
        calls[engine] = functools.partial(step, fast, optimiser, inputs)
        calls[engine]()
    return engines.interleave(calls, arguments.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES, help=f"default: {' '.join(CASES)}")
    parser.add_argument("--dropout", type=float, default=0.1, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    model = Contrastive(arguments.dropout)

    print(f"{suite.describe_machine(arguments.threads)}; {engines.versions('torch')}")
    print(f"Median ms of a step, with dropout {arguments.dropout}. Speed is Inductor over Rabbet.")
    suite.print_heading("batch x length", *ENGINES, "speed", "gradient error")
    errors = []
    for case in arguments.cases:
        torch.compiler.reset()
        inputs = batch_of(case)
        errors.append(gradient_error(model, inputs, arguments.threads))
        times = race(model, inputs, arguments)
        cells = [f"{times[engine] * 1e3:.1f}" for engine in ENGINES]
        speed = times["inductor"] / times["rabbet"]
        suite.print_row(case, *cells, f"{speed:.2f}", f"{errors[-1]:.1e}")
    return int(not all(error <= TOLERANCE for error in errors))


if __name__ == "__main__":
    sys.exit(main())
