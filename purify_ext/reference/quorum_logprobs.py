from math import inf, nan

import torch
from torch import Tensor

from purify_ext.arguments import Members, Mixture, check_quorum
from purify_ext.checks import REFERENCE_DTYPES
from purify_ext.reference.common import column, padded, tempered
from purify_ext.reference.mix_logprobs import distribution

ROUNDING = 1e-12  # An agreed mass this near to 1/2 or to 1 counts as that.


def quorum_logprobs(
    public: Tensor,
    members: Tensor,
    *,
    quorum: int | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    allowed: Tensor | None = None,
) -> Tensor:
    """`purify_ext.quorum_logprobs`, in float64."""
    options = temperature, 0, 1.0, 0.0, vocab_size, allowed
    return served(*check_quorum(public, members, quorum, *options, REFERENCE_DTYPES))


@torch.no_grad()
def served(public: Mixture, members: Members) -> Tensor:
    """The agreement, after what acts on it: a temperature above 1, the mask and the filters."""
    first, vocab = public.logits[0], public.vocab_size
    t = column(first, public.temperature, public.row_temperature)
    base, models = first[:, :vocab].double(), members.members[..., :vocab].double().transpose(0, 1)
    models = models.where(_usable(models), base)
    q = _agreement(_logprobs(base, t), _logprobs(models, t), members.quorum)

    possible = q > -inf if public.allowed is None else (q > -inf) & public.allowed[:, :vocab]
    kept = possible.any(-1, keepdim=True)
    scores = q.where(kept, base).where(_usable(base), nan)
    rest = t.where(~kept | (t <= 0) | ~(t <= 1), 1)  # A bad temperature stays bad.
    return distribution(public._replace(logits=[padded(scores, first)], row_temperature=rest[:, 0]))


def _usable(logits: Tensor) -> Tensor:
    return (logits < inf).all(-1, keepdim=True) & (logits > -inf).any(-1, keepdim=True)


def _logprobs(logits: Tensor, t: Tensor) -> Tensor:
    """At a temperature of at most 1. At 0 a model is sure of its best token, so that agreeing is voting."""
    vote = torch.full_like(logits, -inf).scatter(-1, logits.argmax(-1, keepdim=True), 0.0)
    return tempered(logits, t.clamp(max=1)).log_softmax(-1).where(t > 0, vote)


def _agreement(public: Tensor, members: Tensor, quorum: int) -> Tensor:
    """In log space, because a mask may keep only tokens whose probabilities underflow."""
    agreed = members.sort(0, descending=True).values[quorum - 1]
    room = (public + (-(agreed - public).expm1()).log()).where(public > agreed, -inf)
    mass = agreed.exp().sum(-1, keepdim=True)
    portion = ((1 - mass) / room.exp().sum(-1, keepdim=True)).clamp(max=1)
    filled = agreed.logaddexp(portion.log() + room).where(mass < 1 - ROUNDING, agreed - mass.log())
    # Members that recite different secrets can agree on some of the mass by coincidence, so that is ignored.
    gate = (10 * mass - 5).clamp(0, 1).where(mass > 0.5 + ROUNDING, 0)
    return (gate.log() + filled).logaddexp((1 - gate).log() + public)
