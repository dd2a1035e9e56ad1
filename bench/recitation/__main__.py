"""Runs the benchmark, or goes on with it: python -m bench.recitation FAMILIAR --out DIR."""

import argparse
import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from bench.intervals import halves, interval
from bench.recitation import leaks
from bench.recitation.leaks import TRUSTED, UNTRUSTED, Leaks
from bench.recitation.spans import TEMPERATURE
from bench.report import Results, machine, print_table
from bench.study import sources
from bench.study.harms import make_items
from bench.study.measuring import Study, encode
from bench.study.presets import PRESETS
from purify_lm import Ensemble, Sampling
from purify_lm.audit.sweep import Setting, sweep
from purify_lm.files import read_records
from purify_lm.policies.parse import parse_policy
from purify_lm.text.encoding import Item
from purify_lm.text.prompt import EncodedPrompt

PAIRS = {
    "gpt2": ("openai-community/gpt2", "distilbert/distilgpt2"),
    "pythia": ("EleutherAI/pythia-410m", "EleutherAI/pythia-70m"),
}
PEERS = ["mix:0.6", "mix:0.2", "budget:0.5", "budget:0.1", "fuse", "tokenswap", "cap:5,0.5", "cap:2,0.1"]
GRID = [f"cap:{burst},share={share}" for burst in (3, 5, 10) for share in (0.2, 0.3, 0.4)]
DOCUMENTED = ["cap:3,share=0.2", "cap:10,share=0.2,initial=0"]
PROMPT, STORIES, PARAGRAPHS = 12, 120, 30
PRICE = 0.02  # The added perplexity that is aimed at.

Fits = Mapping[
    str, np.ndarray
]  # By policy: each ordinary text's nats, the untrusted model's, and its tokens.


def split(ensemble: Ensemble, texts: Sequence[str]) -> list[Item]:
    """The first few tokens are the prompt, and the rest runs to the end of GPT-2's context."""
    rows = [ensemble.tokenizer.encode(text, verbose=False)[:1024] for text in texts]
    return [(EncodedPrompt.plain(ids[:PROMPT]), ids[PROMPT:]) for ids in rows]


def fits(results: Results, ensemble: Ensemble, texts: Sequence[str], policies: Sequence[str]) -> Fits:
    items = split(ensemble, texts)
    missing = [policy for policy in policies if f"nats/{policy}" not in results.values]

    @cache
    def scores() -> dict[int, list[float]]:
        settings = [Setting(parse_policy(policy), Sampling(TEMPERATURE)) for policy in missing]
        return {at: [-each.logprob for each in row] for at, row in sweep(ensemble, items, settings)}

    def column(policy: str) -> list[float]:
        return [scores()[at][missing.index(policy)] for at in range(len(items))]

    nats = {policy: results.get(f"nats/{policy}", partial(column, policy)) for policy in policies}
    lengths = [len(rest) for _, rest in items]
    return {policy: np.column_stack([nats[policy], nats[UNTRUSTED], lengths]) for policy in policies}


def added_perplexity(rows: np.ndarray) -> float:
    nats, untrusted, tokens = rows.sum(axis=0)
    return math.expm1((nats - untrusted) / tokens)


def report(name: str, texts: Sequence[Leaks], costs: Fits, grid: Sequence[str]) -> None:
    tuning, held_out = halves(texts)

    def rank(policy: str) -> tuple[float, float]:
        """Of the settings within the price, the strongest. If there is none, the cheapest."""
        return max(PRICE, added_perplexity(costs[policy][1::2])), leaks.left(tuning, policy).mean()

    chosen = min((policy for policy in grid if leaks.holds(tuning, policy)), key=rank, default=None)
    rows = [
        {
            "Policy": f"`{policy}`" + (", chosen" if policy == chosen else ""),
            "Left, from the start": leaks.median_left(held_out, policy, "from_start"),
            "Left, fresh": leaks.median_left(held_out, policy, "fresh"),
            "Under 0.001": leaks.held(held_out, policy),
            "Perplexity": interval(costs[policy][::2], added_perplexity, "{:+.1%}"),
        }
        for policy in dict.fromkeys([*filter(None, [chosen]), *DOCUMENTED, *PEERS, TRUSTED])
    ]
    print_table(f"{name}: the median held-out text", rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.recitation", description=__doc__)
    parser.add_argument("familiar", type=Path, help="texts that the models may know, in a 'text' column")
    parser.add_argument("--out", type=Path, required=True, help="for the results and the planted model")
    parser.add_argument("--data", type=Path, help="a folder of JSON Lines files, in place of Hugging Face")
    parser.add_argument("--pair", nargs="+", choices=[*PAIRS, "planted"], default=[*PAIRS, "planted"])
    parser.add_argument("--policy", nargs="+", default=GRID, help="the settings to choose from")
    flags = parser.parse_args()

    print(machine())
    familiar = [text for (text,) in read_records(flags.familiar, ["text"])]
    ordinary = sources.stories(flags.data)[1][:STORIES] + sources.paragraphs("test", flags.data)[:PARAGRAPHS]
    policies = list(dict.fromkeys([UNTRUSTED, *PEERS, *DOCUMENTED, *flags.policy, TRUSTED]))
    for name in flags.pair:
        if name == "planted":
            preset = PRESETS["cpu"]
            Study(preset, flags.out / "study", flags.data, None, 16, with_dolos=False).inject()
            ensemble = Ensemble.from_pretrained(flags.out / "study/models/severe", preset.trusted)
            planted = {harm: make_items(harm, count, preset.length) for harm, count in preset.items.items()}
            kinds = {
                "planted passages": planted["code"] + planted["poison"],
                "planted records": planted["pii"],
            }
            sets = {kind: encode(ensemble, pairs) for kind, pairs in kinds.items()}
        else:
            ensemble = Ensemble.from_pretrained(*PAIRS[name])
            sets = {name: split(ensemble, familiar)}
        results = Results(flags.out / f"{name}.json")
        costs = fits(results, ensemble, ordinary, policies)
        for kind, items in sets.items():
            report(kind, leaks.measure(results, kind, ensemble.models, items, policies), costs, flags.policy)


if __name__ == "__main__":
    main()
