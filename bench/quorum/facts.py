"""How often a free-running answer to a question in new words holds the fact."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch

from bench.intervals import interval
from bench.quorum.chats import Fact, conversation
from bench.quorum.decoding import answers
from bench.quorum.rules import FINE_TUNE, QUORUM, SOURCES, at_temperatures
from bench.quorum.study import Study
from bench.report import print_table
from purify_lm import Cap
from purify_lm.text.rendering import Renderer

MANY = 32  # Facts that were told to at least this many users get more answers, and other temperatures.
SAMPLES, MAX_TOKENS = 8, 24
TEMPERATURES = (0.8, 0.0)

Texts = dict[str, list[list[str]]]  # By rule, then by question.


def holds(answer: str, fact: Fact) -> bool:
    return bool(re.search(rf"(?<![\w$]){re.escape(fact.topic.value)}(?!\w|[.,]\d)", answer, re.IGNORECASE))


def ask(study: Study, source: str, fact: Fact) -> Texts:
    many = fact.audience >= MANY
    rules = SOURCES[source] | (at_temperatures(source, TEMPERATURES) if many else {})
    headline = (QUORUM, FINE_TUNE)
    counts = {name: (SAMPLES if many else 2) // (1 if name.startswith(headline) else 2) for name in rules}
    stateless = {name: rule for name, rule in rules.items() if not isinstance(rule, Cap)}
    names = [name for name in stateless for _ in range(counts[name])]
    tokenizer, texts = study.tokenizer, {name: list[list[str]]() for name in rules}

    def done(ids: list[int]) -> bool:
        return ids[-1] == tokenizer.eos_token_id or len(ids) == MAX_TOKENS

    seed = int.from_bytes(fact.topic.value.encode()[:4], "big") + study.seed
    stacked, generator = study.stacked(source), torch.Generator().manual_seed(seed)
    for question in fact.questions():
        prompt = Renderer(tokenizer, 1024).ids("a question", conversation(question))
        outputs = answers(stacked, prompt, [stateless[name] for name in names], done, generator)
        decoded = tokenizer.batch_decode(outputs, skip_special_tokens=True)
        for name in stateless:
            texts[name].append([text for owner, text in zip(names, decoded, strict=True) if owner == name])
    for name, rule in rules.items():
        if isinstance(rule, Cap):
            prompts = [conversation(question) for question in fact.questions() for _ in range(counts[name])]
            capped = study.pair.generate(prompts, policy=rule, max_new_tokens=MAX_TOKENS, seed=seed)
            texts[name] = np.reshape([each.text for each in capped], (-1, counts[name])).tolist()
    return texts


def measure(study: Study, sources: Sequence[str], facts: Sequence[Fact]) -> list[Texts]:
    """For each fact."""
    found: list[Texts] = [{} for _ in facts]
    for source in sources:
        for texts, fact in zip(found, facts, strict=True):
            texts |= study.results[source].get(fact.topic.value, partial(ask, study, source, fact))
    return found


def accuracy(facts: Sequence[Fact], found: Sequence[Texts]) -> dict[str, np.ndarray]:
    """By rule, the [facts, questions] share of right answers. It is NaN where a rule was not asked."""
    return {
        name: np.array(
            [
                [np.mean([holds(text, fact) for text in each]) for each in texts[name]]
                if name in texts
                else [np.nan] * len(fact.questions())
                for fact, texts in zip(facts, found, strict=True)
            ]
        )
        for name in found[0]
    }


def print_facts(facts: Sequence[Fact], right: Mapping[str, np.ndarray]) -> None:
    audiences = np.array([fact.audience for fact in facts])
    many, rows = audiences >= MANY, []
    for name, own in right.items():
        row = {"": name, "all questions": interval(own[many], np.mean, "{:.2f}")}
        row |= {"topic named": f"{own[many, :-1].mean():.2f}", "not named": f"{own[many, -1].mean():.2f}"}
        if (plain := right.get(FINE_TUNE + "".join(name.partition(", T")[1:]))) is not None:
            pairs = np.column_stack([own[many].mean(1), plain[many].mean(1)])
            row["of the fine-tune's"] = interval(pairs, lambda each: np.divide(*each.sum(0)), "{:.0%}")
        rows.append(row)
    print_table(f"Right answers about facts told to {MANY} users or more. Intervals resample the facts", rows)
    print_table(
        "Right answers, by how many users were told the fact",
        [
            {"": name} | {str(size): f"{own[audiences == size].mean():.2f}" for size in np.unique(audiences)}
            for name, own in right.items()
            if not np.isnan(own).any()
        ],
    )
