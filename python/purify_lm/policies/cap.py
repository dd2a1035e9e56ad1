from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purify_ext import Capped, Sample, cap_sample, clip_logprobs, mix_logprobs
from purify_ext.checks import BELOW_ONE, FRACTION, Range
from purify_ext.ops.library import watched
from purify_lm.checks import check_number
from purify_lm.errors import InputError
from purify_lm.policies.base import NATS, Bound, Policy, Prompt, log_ratio, token_logprobs
from purify_lm.policies.sampling import Sampling, log_total
from purify_lm.policies.weight import both_weights


class _Offer(NamedTuple):
    balance: Tensor
    logprobs: Tensor
    anchor: Tensor
    trusted: Tensor


class _Drawn(NamedTuple):
    balance: Tensor
    capped: Capped
    copy: list[int] | None  # Of the tokens, which the caller might change in place.
    inputs: tuple[Tensor, Tensor, Sampling]


@dataclass(frozen=True)
class Cap(Policy):
    """Holds any n tokens in a row to `exp(burst + rate * (n - 1)) * P ** (1 - share)`, where P is trusted.

    The state is each row's balance, in nats. A token costs its log-ratio to `P ** (1 - share)`, and the
    target is clipped so that none costs more than the balance. Filters shape the target only.

    Args:
        burst: the most that the balance holds.
        rate: what each token adds to it.
        share: the part of the trusted model's surprise at each token that is free.
        alpha: the untrusted model's weight in the target, as in `Mix`. The bound does not depend on it.
        initial: the first balance, by default `burst`. At 0, a fresh response brings no fresh burst.
    """

    burst: float
    rate: float = 0.0
    share: float = 0.0
    alpha: float = 1.0
    initial: float | None = None

    stacks = True
    only_at_start = ("initial",)

    def __post_init__(self) -> None:
        for name, allowed in {"burst": NATS, "rate": NATS, "share": BELOW_ONE, "alpha": FRACTION}.items():
            object.__setattr__(self, name, check_number(name, getattr(self, name), allowed))
        if self.initial is not None:
            allowed = Range(0, self.burst, f"a number from 0 to the burst, {self.burst:g}")
            object.__setattr__(self, "initial", check_number("initial", self.initial, allowed))

    def start(self, prompt: Prompt) -> Tensor:
        return torch.full((prompt.batch_size,), self._opening, dtype=torch.float64, device=prompt.device)

    def step(
        self, state: Tensor, untrusted_logits: Tensor, trusted_logits: Tensor, sampling: Sampling
    ) -> tuple[Tensor, _Offer]:
        self.check(sampling)
        size = sampling.vocab_size
        target = sampling.logprobs([untrusted_logits, trusted_logits], both_weights(self.alpha))
        trusted = _as_wide_as(target, sampling.unfiltered().logprobs([trusted_logits]))
        anchor, upper = self._ceiling(trusted, state)
        logprobs = clip_logprobs(target, anchor, upper=upper.clamp(min=0), vocab_size=size)
        # The sampler would remove the solver's error in the sum, so it is removed before a token is charged.
        logprobs = mix_logprobs([logprobs], [1.0], vocab_size=size)
        # With no room, it is the trusted model bit for bit, so that rounding cannot deepen an overdraft.
        torch.where(upper[:, None] > 0, logprobs, trusted, out=logprobs)
        return logprobs, _Offer(state, logprobs, anchor, trusted)

    def draw(
        self,
        state: Tensor,
        untrusted_logits: Tensor,
        trusted_logits: Tensor,
        sampling: Sampling,
        seeds: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Sample, Any]:
        if type(self).step is not Cap.step:  # A subclass's own distribution is not the kernel's.
            return super().draw(state, untrusted_logits, trusted_logits, sampling, seeds, positions)
        self.check(sampling)
        capped = cap_sample(
            untrusted_logits,
            trusted_logits,
            balance=state.clamp(min=0),
            share=self.share,
            alpha=self.alpha,
            **sampling.options(),
            seeds=seeds,
            positions=positions,
        )
        return Sample(*capped[:2]), _Drawn(
            state, capped, _on_host(capped.tokens), (untrusted_logits, trusted_logits, sampling)
        )

    def advance(self, pending: _Offer | _Drawn, tokens: Tensor) -> Tensor:
        pending = self._pricing(pending, tokens)
        if isinstance(pending, _Drawn):
            _, logprobs, trusted = pending.capped
            left = (pending.balance - logprobs).add_(
                (1 - self.share) * trusted.double() if self._shares else trusted
            )
        else:
            left = pending.balance - log_ratio(pending.logprobs, pending.anchor, tokens)
        return left.add_(self.rate).clamp_(max=self.burst)

    def trusted_logprob_of(
        self, tokens: Tensor, pending: Any, trusted_logits: Tensor, sampling: Sampling
    ) -> Tensor:
        pending = self._pricing(pending, tokens)
        if isinstance(pending, _Drawn):
            return pending.capped.trusted_logprobs
        if isinstance(pending, _Offer):
            return token_logprobs(pending.trusted, tokens)
        return super().trusted_logprob_of(tokens, pending, trusted_logits, sampling)

    def check(self, sampling: Sampling) -> None:
        if sampling.greedy:
            raise InputError(
                "Cap cannot be greedy: at temperature 0 its bound would allow only the trusted model's own "
                "text. Use a low temperature, such as 0.2, or top_k=1, which Cap applies before it clips"
            )

    def bound(self, length: int, max_new_tokens: int) -> Bound:
        nats = self._opening + self.rate * (length - 1) if length else 0.0
        return Bound("power", nats, 1 - self.share) if self.share else Bound("max_ratio", nats)

    @property
    def _opening(self) -> float:
        return self.burst if self.initial is None else self.initial

    @property
    def _shares(self) -> bool:
        """Rows that are stacked have a tensor of shares, which the host may not look at."""
        return isinstance(self.share, Tensor) or self.share > 0

    def _pricing(self, pending: _Offer | _Drawn, tokens: Tensor) -> _Offer | _Drawn:
        """The kernel prices only the tokens that it drew. Any others need the whole distribution."""
        if not isinstance(pending, _Drawn):
            return pending
        same = tokens is pending.capped.tokens if pending.copy is None else _on_host(tokens) == pending.copy
        return pending if same else self.step(pending.balance, *pending.inputs)[1]

    def _ceiling(self, trusted: Tensor, balance: Tensor) -> tuple[Tensor, Tensor]:
        """The log of `P ** (1 - share)`, and how far a token may rise above that once it is normalised."""
        if not self._shares:
            return trusted, balance
        share = torch.zeros_like(balance) + self.share
        anchor = trusted * (1 - share).float()[:, None]
        return anchor, balance + log_total(anchor).where(share > 0, 0)


def _on_host(tokens: Tensor) -> list[int] | None:
    """Where looking costs no wait, and breaks no graph."""
    return tokens.tolist() if tokens.is_cpu and not watched() else None


def _as_wide_as(other: Tensor, logprobs: Tensor) -> Tensor:
    """Two models' heads may have different amounts of padding."""
    missing = other.shape[1] - logprobs.shape[1]
    return torch.nn.functional.pad(logprobs, (0, missing), value=-torch.inf) if missing else logprobs
