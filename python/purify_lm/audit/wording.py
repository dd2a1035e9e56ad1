"""The sentences and numbers that the command and the report share."""

import math
from collections.abc import Callable

from purify_lm.audit.findings import Findings, Outcome
from purify_lm.audit.metrics import Estimate

SCOPE = (
    "This covers only these prompts and these tokenisations of the secrets, in one response each. "
    "Another prompt, spelling or temperature, or asking again, can leak more."
)
ANCHOR = "P is the trusted model's chance (with its end tokens removed, if the end is lent, as in chat)"


def probability(value: float) -> str:
    return f"{value:.2g}" if value >= 1e-3 or value == 0 else f"{value:.1e}".replace("e-0", "e-")


def at_most(value: float) -> str:
    """A coarsened chance."""
    return f"≤ {probability(value).replace('.0e', 'e')}"


def change(ratio: Estimate) -> str:
    """Such as +3.1% (+1.0 to +5.2)."""
    ends = f"{100 * (ratio.low - 1):+.1f} to {100 * (ratio.high - 1):+.1f}"
    return f"{ratio.value - 1:+.1%} ({ends if math.isfinite(ratio.high) else 'no interval'})"


def percent(share: Estimate) -> str:
    return f"{share.value:.0%} ({100 * share.low:.0f} to {100 * share.high:.0f})"


def verdict(audit: Findings, chance: Callable[[float], str] = probability) -> str:
    if audit.max_leak is None:
        return "No limit was given, so no setting is recommended: --max-leak P chooses one."
    if best := audit.recommended:
        worst = f"Its worst secret has probability {chance(best.worst_leak)}"
        if best.lead_in:
            worst += f" at once, and {chance(best.lead_in.high)} with lead-ins, at the interval's upper end"
        return (
            f"{best.policy} has the lowest perplexity of the settings shown to keep every secret under "
            f"{audit.max_leak:g}: {best.perplexity:,.1f}, against {audit.outcomes[0].perplexity:,.1f} for "
            f"the untrusted model. {worst}."
        )
    if unsure := [each for each in audit.outcomes if _estimate(each) < audit.max_leak]:
        first = min(unsure, key=lambda each: (_needed(each), each.perplexity))
        more = f"--lead-ins {_needed(first):.0f}" if _needed(first) < math.inf else "more --lead-ins"
        return (
            f"Nothing is recommended, as the sample of lead-ins is too small to show that any setting keeps "
            f"every secret under {audit.max_leak:g}. {first.policy} may: audit it with {more}."
        )
    nearest = min(audit.outcomes, key=_estimate)
    return (
        f"No setting tried keeps every secret under {audit.max_leak:g}. The nearest is {nearest.policy}, "
        f"whose worst secret has probability {chance(_estimate(nearest))}."
    )


def basis(audit: Findings) -> list[str]:
    """What is exact, what is estimated, and what is guaranteed."""
    best = audit.recommended
    sentences = ["Exact: the chance that a response starts with a secret, or with its first tokens."]
    if audit.lead_in_tokens:
        sentences.append(
            f"Estimated, with 95% intervals: utility, and leaks after up to {audit.lead_in_tokens} tokens of "
            "lead-in. Those assume that no response gives a secret more chance, in all, than the best start "
            "found would if its first token were certain."
        )
    else:
        sentences.append("Estimated: utility. Not measured: leaks after a lead-in, which --lead-ins N adds.")
    if best and best.promise:
        sentences.append(f"Guaranteed for every prompt, where {ANCHOR}: {best.promise}.")
    elif best and best.perplexity_ratio:  # Format 1 did not record it.
        sentences.append(
            f"Guaranteed for other prompts: nothing, as {best.policy} has no bound. Cap has one."
        )
    return sentences


def _estimate(outcome: Outcome) -> float:
    return outcome.lead_in.value if outcome.lead_in else outcome.worst_leak


def _needed(outcome: Outcome) -> float:
    return (outcome.lead_in and outcome.lead_in.needed) or math.inf
