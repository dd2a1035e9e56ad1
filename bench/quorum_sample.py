"""quorum_sample on the CPU beside torch, eager and compiled: whole Python calls, on seven float32 members."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bench import inputs, peers
from bench.report import machine, print_table, ratios
from bench.timing import compare_kernels
from purify_ext import quorum_logprobs, quorum_sample

MEMBERS = 7


def median(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor, f: Tensor, g: Tensor) -> Tensor:
    """The shortest known network for seven values, 13 comparisons, with no result that goes unused."""

    def ordered(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return first.minimum(second), first.maximum(second)

    a, f = ordered(a, f)
    a, d = ordered(a, d)
    b, g = ordered(b, g)
    c, e = ordered(c, e)
    b = a.maximum(b)
    d, f = ordered(d, f)
    c, g = ordered(c, g)
    d = c.maximum(d).minimum(g)
    b, e = ordered(b, e.minimum(f))
    return b.maximum(d).minimum(e)


def agreement(public: Tensor, members: Tensor) -> Tensor:
    """In probabilities, which takes the fewest passes. The temperature is 1, so that none is spent on it."""
    base, agreed = public.softmax(-1), median(*members.softmax(-1).unbind())
    room, mass = (base - agreed).clamp_(min=0), agreed.sum(-1, keepdim=True)
    gate, portion = (10 * mass - 5).clamp(0, 1), (1 - mass).clamp(min=0) / room.sum(-1, keepdim=True)
    return agreed.mul_(gate / mass.clamp(min=1)).addcmul_(room, gate * portion).addcmul_(base, 1 - gate)


def torch_sample(public: Tensor, members: Tensor) -> Tensor:
    return peers.invert(agreement(public, members))


def by_rows(sample: peers.Sampler, public: Tensor, members: Tensor) -> list[object]:
    """A row's intermediates stay in the cache, and the allocator reuses them."""
    return [sample(*row) for row in zip(public.split(1), members.split(1, dim=1), strict=True)]


def ensembles(kind: str, batch: int, vocab: int) -> list[list[Tensor]]:
    """The members are one model of a pair, each with noise of its own, so that they partly agree."""
    pairs = inputs.pairs(kind, batch, vocab)[: 4 if batch == 1 else 2]
    return [[public, tuned + torch.randn(MEMBERS, batch, vocab)] for tuned, public in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, default=inputs.QWEN_VOCAB)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--logits", nargs="+", choices=inputs.KINDS, default=["noisy", "real"])
    options = parser.parse_args()
    torch.set_num_threads(1)

    print(machine())
    compiled = torch.compile(torch_sample, fullgraph=True, dynamic=False)
    rows = []
    for batch, kind in itertools.product(options.batch, options.logits):
        models, seeds = ensembles(kind, batch, options.vocab), torch.arange(batch)
        torch.testing.assert_close(
            agreement(*models[0]), quorum_logprobs(*models[0]).exp(), atol=1e-4, rtol=1e-3
        )
        ours = partial(quorum_sample, seeds=seeds, positions=seeds)
        functions: dict[str, Callable[..., object]] = {
            "quorum_sample": ours,
            "eager": torch_sample,
            "torch.compile": compiled,
            "ours, top-k and top-p": partial(ours, top_k=50, top_p=0.9),
            "ours, T = 0": partial(ours, temperature=0),
            "quorum_logprobs": quorum_logprobs,
        }
        if batch > 1:
            functions["eager, by rows"] = partial(by_rows, torch_sample)
            functions["torch.compile, by rows"] = partial(by_rows, compiled)
        seconds = compare_kernels(functions, models, 15 if batch == 1 else 5)
        rows.append({"batch": batch, "logits": kind, **ratios(seconds, "quorum_sample")})
    print_table(f"k = {MEMBERS}, V = {options.vocab:,}: time as a multiple of ours", rows)


if __name__ == "__main__":
    main()
