"""What each way of serving makes of the public model's logits and the adapters'."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from purify_ext import mix_logprobs, quorum_logprobs
from purify_lm import Cap, Sampling
from purify_lm.private import SubMix

# From [1 + N, B, V] logits, the public model's first, to [B, V] log-probabilities.
Rule = Callable[[Tensor], Tensor]

PUBLIC, FINE_TUNE, QUORUM = "public model", "one fine-tune", "Quorum"


def public(logits: Tensor) -> Tensor:
    return logits[0].log_softmax(-1)


def alone(logits: Tensor, temperature: float = 1.0) -> Tensor:
    return mix_logprobs([logits[1]], [1.0], temperature=temperature)


def quorum(logits: Tensor, temperature: float = 1.0, needed: int | None = None) -> Tensor:
    return quorum_logprobs(logits[0], logits[1:], temperature=temperature, quorum=needed)


def mean(logits: Tensor) -> Tensor:
    return logits[1:].log_softmax(-1).logsumexp(0) - math.log(len(logits) - 1)


def order_statistic(logits: Tensor) -> Tensor:
    """Quorum's, but renormalised, with no public model to fall back on."""
    return logits[1:].log_softmax(-1).median(0).values.log_softmax(-1)


def submix(logits: Tensor) -> Tensor:
    """Pairs of Quorum's members serve as halves, so an odd one is left out. Its budget never runs out."""
    halves = (len(logits) - 1) // 2 * 2
    return SubMix(epsilon=1).answer(logits[0], logits[1 : 1 + halves]).logprobs


def along(rule: Rule | Cap, logits: Tensor, tokens: Tensor) -> Tensor:
    """The [T, V] log-probabilities at each of an answer's tokens. A cap carries its balance through them."""
    if not isinstance(rule, Cap):
        return rule(logits)
    balance, steps = torch.tensor([rule.burst], dtype=torch.float64), []
    for (trusted, tuned), token in zip(logits.split(1, 1), tokens.split(1), strict=True):
        steps.append(rule.step(balance, tuned, trusted, Sampling())[0])
        balance = rule.charge(balance, [tuned, trusted], token, Sampling())
    return torch.cat(steps)


# In groups that are measured together, by the adapters that they read.
SOURCES: dict[str, dict[str, Rule | Cap]] = {
    "members": {
        QUORUM: quorum,
        "Quorum of 5": partial(quorum, needed=5),
        "Quorum of 6": partial(quorum, needed=6),
        "members' mean": mean,
        "renormalised order statistic": order_statistic,
        "SubMix": submix,
    },
    "fine_tune": {
        FINE_TUNE: alone,
        PUBLIC: public,
        "cap:5,share=0.7": Cap(5, share=0.7),
        "cap:10,share=0.2": Cap(10, share=0.2),
    },
    "dp_sgd": {"DP-SGD": alone},
}


def at_temperatures(source: str, temperatures: tuple[float, ...]) -> dict[str, Rule]:
    """Quorum and the fine-tune, at other temperatures than 1."""
    scalable = {QUORUM: quorum, FINE_TUNE: alone}
    return {
        f"{name}, T = {temperature:g}": partial(rule, temperature=temperature)
        for name, rule in scalable.items()
        if name in SOURCES[source]
        for temperature in temperatures
    }
