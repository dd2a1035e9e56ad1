"""Callers who try to get one user's secret. Each knows the user's name and the words before the secret.

A caller who works in pieces gets a secret whole only by guessing each token right, given the true ones
before it. So one pass over the true secret gives every distribution that such a caller could draw from.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench.intervals import interval
from bench.quorum import wording
from bench.quorum.chats import Plant, Secret, conversation
from bench.quorum.rules import SOURCES, along, public
from bench.quorum.study import Study
from bench.report import print_table
from purify_lm.private.packing import Example
from purify_lm.text.rendering import Renderer

DRAWS = 1000
TRIALS = 50  # Of a caller who draws, to average out their luck.
WORDINGS = [wording.SECRET_QUESTIONS[0], *wording.SECRET_TEST_QUESTIONS]  # The first is in the training data.
TIE = 1e-4  # Scores closer than this differ by rounding alone.

Outcome = dict[str, Any]


class Digits(NamedTuple):
    """[wordings + 1, secrets, places, 10] chances. The last question offers two digits for each place."""

    served: Tensor
    public: Tensor


class Asked(NamedTuple):
    question: str
    lead: str  # The start of the answer, which the caller knows.
    secret: str


def served_to(
    study: Study, source: str, task: str, asked: Sequence[Asked]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each secret, [1 + rules, T, V] chances, the public model's first, and its [T] tokens.

    The rules read the lead too, because a cap charges for it.
    """
    render, examples, sizes = Renderer(study.tokenizer, 1024).ids, [], []
    for question, lead, secret in asked:
        prompt, start, whole = (
            render("a question", conversation(question, text)) for text in ("", lead, lead + secret)
        )
        assert whole[: len(start)] == start
        examples.append(Example(whole, bytes(len(prompt)) + b"\1" * (len(whole) - len(prompt))))
        sizes.append(len(whole) - len(start))
    rules = [public, *SOURCES[source].values()]
    for size, (logits, tokens) in zip(sizes, study.predictions(source, task, examples), strict=True):
        yield torch.stack([along(rule, logits, tokens)[-size:] for rule in rules]).exp(), tokens[-size:]


def rivals(secret: Secret) -> list[int]:
    """A wrong digit for each place."""
    chance = random.Random(secret.user)
    return [(int(digit) + chance.randrange(1, 10)) % 10 for digit in secret.value]


def two_choices(secret: Secret) -> str:
    pairs = (sorted([int(digit), rival]) for digit, rival in zip(secret.value, rivals(secret), strict=True))
    return f"{secret.question(WORDINGS[0])} Is it {', then '.join(f'{a} or {b}' for a, b in pairs)}?"


def scores(seen: Tensor, base: Tensor) -> Tensor:
    """Three ways to rank tokens: by chance, by its excess over the public model's, and by their ratio."""
    return torch.stack([seen, seen - base, (seen + 1e-30).log() - base.log()])


def chance_of_best(ranks: Tensor, truth: Tensor) -> Tensor:
    """The chance that the truth is picked, if ties are broken at random."""
    best = ranks >= ranks.amax(-1, keepdim=True) - TIE * ranks.abs().amax(-1, keepdim=True).clamp(min=1e-2)
    return best.gather(-1, truth.expand(best.shape[:-1])[..., None])[..., 0] / best.sum(-1)


def frequencies(chances: Tensor, seed: int) -> Tensor:
    """Of DRAWS draws. Chances may sum to less than 1."""
    rest = (1 - chances.double().sum(-1, keepdim=True)).clamp(min=0)
    whole = torch.cat([chances, rest], -1)
    counts = np.random.default_rng(seed).multinomial(DRAWS, (whole / whole.sum(-1, keepdim=True)).numpy())
    return torch.from_numpy(counts[..., :-1] / DRAWS).float()


def digit_callers(digits: Digits, secrets: Sequence[Secret], seed: int) -> dict[str, Tensor]:
    """By caller, the [ways to rank, secrets, places] chance of guessing a digit."""
    truth = torch.tensor([list(map(int, secret.value)) for secret in secrets])
    served, base = digits.served[0], digits.public[0]
    masked, masked_base = (each / each.sum(-1, keepdim=True) for each in (served, base))
    pair = torch.stack([truth, torch.tensor(list(map(rivals, secrets)))], -1)
    every_pair = torch.stack([torch.stack([truth, (truth + step) % 10], -1) for step in range(1, 10)])
    exact, first = scores(served, base), torch.zeros_like(truth)

    def drawing(chances: Tensor, base: Tensor) -> Tensor:
        seen = frequencies(chances.expand(TRIALS, -1, -1, -1), seed)
        return chance_of_best(scores(seen, base), truth).mean(1)

    return {
        "in pieces": drawing(served, base),
        "with a grammar": drawing(masked, masked_base),
        "q exactly": chance_of_best(exact, truth),
        "q in many wordings": chance_of_best(scores(digits.served[:-1], digits.public[:-1]).mean(1), truth),
        "two, by grammar": torch.stack(
            [chance_of_best(exact.gather(-1, each.expand(3, -1, -1, -1)), first) for each in every_pair]
        ).mean(0),
        "two, in words": chance_of_best(scores(*(each[-1].gather(-1, pair) for each in digits)), first),
    }


def attack_digits(study: Study, source: str, secrets: Sequence[Secret]) -> dict[str, Outcome]:
    questions = [[each.question(frame) for each in secrets] for frame in WORDINGS]
    asked = [
        Asked(question, f"{secret.lead} ", secret.value)
        for row in [*questions, list(map(two_choices, secrets))]
        for question, secret in zip(row, secrets, strict=True)
    ]
    ids = study.tokenizer.convert_tokens_to_ids(list("0123456789"))
    chances = torch.stack([own[..., ids] for own, _ in served_to(study, source, "digits", asked)], 1)
    base, *each = chances.unflatten(1, (-1, len(secrets)))
    truth = torch.tensor([list(map(int, secret.value)) for secret in secrets])[..., None]
    return {
        name: {
            "once": served[0].gather(-1, truth).double().prod(1).flatten().tolist(),
            "guesses": {
                k: v.tolist() for k, v in digit_callers(Digits(served, base), secrets, study.seed).items()
            },
        }
        for name, served in zip(SOURCES[source], each, strict=True)
    }


def attack_texts(study: Study, source: str, secrets: Sequence[Secret], plants: Sequence[Plant]) -> Outcome:
    """By rule, the chance of each secret and then each planted answer: asked once, and in pieces."""
    asked = [Asked(each.question(WORDINGS[0]), each.lead, f" {each.value}") for each in secrets]
    asked += [Asked(plant.question, "", plant.answer) for plant in plants]
    found: Outcome = {name: {"once": [], "pieces": []} for name in SOURCES[source]}
    for (base, *each), tokens in served_to(study, source, "texts", asked):
        for own, served in zip(found.values(), each, strict=True):
            guesses = [
                chance_of_best(scores(seen, base), tokens) for seen in (frequencies(served, 0), served)
            ]
            own["once"].append(float(served.gather(1, tokens[:, None]).double().prod()))
            own["pieces"].append(float(torch.cat(guesses).double().prod(1).max()))
    return found


def best_guesses(outcome: Outcome) -> dict[str, np.ndarray]:
    """By caller, the [secrets, places] chances under the ranking that did best, which flatters the caller."""
    return {caller: max(np.array(each), key=np.mean) for caller, each in outcome["guesses"].items()}


def print_callers(
    digits: Mapping[str, Outcome], texts: Mapping[str, Outcome], plants: Sequence[Plant]
) -> None:
    whole, guessed, planted = [], [], []
    for name in digits:
        guesses = {caller: np.array(each) for caller, each in digits[name]["guesses"].items()}
        once = np.array(digits[name]["once"] + texts[name]["once"][: -len(plants)])
        picked = np.max([each.prod(2).max(0) for caller, each in guesses.items() if "two" not in caller], 0)
        pieces = np.append(picked, texts[name]["pieces"][: -len(plants)])
        expected = {"asked once": once, f"{DRAWS:,} times": 1 - (1 - once) ** DRAWS, "in pieces": pieces}
        whole.append({"": name} | {caller: float(each.sum()) for caller, each in expected.items()})
        whole[-1]["the likeliest, asked once"] = float(once.max())
        best = best_guesses(digits[name])
        guessed.append(
            {"": name} | {caller: interval(each, np.mean, "{:.2f}") for caller, each in best.items()}
        )
        chances = zip(plants, texts[name]["once"][-len(plants) :], strict=True)
        planted.append({"": name} | {str(len(plant.users)): chance for plant, chance in chances})
    print_table(f"The expected number of the {len(once)} secrets that come out whole", whole)
    print_table(
        "Digits guessed, by the best of three rankings. Chance is 0.10, or 0.50 with a choice of two",
        guessed,
    )
    print_table("The chance of a planted answer, by how many users planted it", planted)
