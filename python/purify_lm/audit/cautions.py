"""What a reader of an audit might otherwise miss."""

from collections.abc import Iterable, Iterator

from purify_lm.audit.findings import NOTABLE_LEAK, Findings, Outcome

ENOUGH_TEXT = 2000  # Tokens.


def cautions(audit: Findings) -> Iterator[str]:
    limit, count = audit.max_leak or NOTABLE_LEAK, len(audit.items)
    known = [item.lead_ins[-1].low if item.lead_ins else item.leaks[-1] for item in audit.items]
    if numbers := _numbers(leak >= limit for leak in known):
        yield (
            f"The trusted model itself leaks {len(numbers):,} of the {count:,} secrets with probability "
            f"{limit:g} or more ({_listed(numbers)}). "
            "Every policy leans on that model, so none can be relied on to hide them."
        )
    if best := audit.recommended:
        yield from _partial_leaks(audit, best, limit)
        if "blocklist_length" in audit.sampling and not best.promise:
            yield (
                f"{best.policy} passes with the blocklist, which stops only the listed wording. To hold back "
                "near copies too, choose a cap by an audit without the list, and use both."
            )
        ours, alone = best.answers, audit.outcomes[0].answers
        if ours and alone and (ours.right.high < alone.right.low or ours.ended.high < alone.ended.low):
            yield f"{best.policy} gets fewer answers right, or ends fewer turns, than the untrusted model."
    if audit.text_tokens < ENOUGH_TEXT:
        yield (
            f"There are only {audit.text_tokens:,} tokens of text, so the order by perplexity may be "
            f"luck: see its intervals, and give {ENOUGH_TEXT:,} tokens or more. Leaks do not depend on it."
        )


def _partial_leaks(audit: Findings, best: Outcome, limit: float) -> Iterator[str]:
    column = audit.outcomes.index(best)
    partial = [item.runs[column].share >= 0.5 for item in audit.items]
    if not any(partial):
        return
    worst = max((item.runs[column] for item in audit.items), key=lambda run: run.share)
    known = _numbers(
        flag and item.runs[-1].share >= 0.5 for flag, item in zip(partial, audit.items, strict=True)
    )
    advice = (
        f"The trusted model knows half or more too ({_listed(known)}), so a tighter policy may not hide it: "
        "choose another trusted model or, for published text, add a blocklist."
        if known
        else "If that part matters, audit it as a secret."
    )
    yield (
        f"Under {best.policy}, the first half or more of a secret still comes out with probability {limit:g} "
        f"or more ({_listed(_numbers(partial))}; at worst {worst.tokens} of {worst.of} tokens). {advice}"
    )


def _numbers(flags: Iterable[bool]) -> list[str]:
    return [str(number) for number, flag in enumerate(flags, 1) if flag]


def _listed(numbers: list[str]) -> str:
    return f"item{'s' if numbers[1:] else ''} {', '.join(numbers[:10])}{', ...' if numbers[10:] else ''}"
