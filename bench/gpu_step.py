"""The engine as the server runs it, under Quorum and Cap, with its steps captured and with graphs off."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from bench import models
from bench.report import machine, print_table
from bench.timing import compare
from purify_lm import Cap
from purify_lm.base_ensemble import BaseEnsemble
from purify_lm.engine.output import Output
from purify_lm.ledger import Ledger
from purify_lm.private import PrivateEnsemble, Quorum
from purify_lm.private.meter import Edition
from purify_lm.sources.model_set import ModelSet

SWITCH = {"captured": "1", "eager": "0"}
MEMBERS, RANK = 7, 16


def random_quorum(
    public: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> PrivateEnsemble:
    """Its members have adapters on every layer, and it has no end token."""
    linear = [(name, each) for name, each in public.named_modules() if isinstance(each, torch.nn.Linear)]
    adapters = [
        {
            name: (torch.randn(each.in_features, RANK) / 20, torch.randn(RANK, each.out_features) / 20)
            for name, each in linear[:-1]  # The last is the head.
        }
        for _ in range(MEMBERS)
    ]
    members, mechanism = ModelSet.stacked(public, adapters, tokenizer), Quorum()
    members.end_ids = []
    ledger = Ledger(folder / "ledger.sqlite", "", mechanism.limit)
    ledger.create(mechanism.accounts(MEMBERS))
    return PrivateEnsemble(Edition(None, members), public, mechanism, ledger)


def serve(
    ensemble: BaseEnsemble[Any], prompts: Sequence[list[int]], switch: str, **options: Any
) -> list[Output]:
    """A request arrives at each step, so rows join the running batch and leave it one by one."""
    os.environ["PURIFY_CUDA_GRAPHS"] = switch
    engine, outputs = ensemble.engine(len(prompts), batch_tokens=2048), []
    for request in ensemble.requests(prompts, seed=0, measure=False, **options):
        outputs.append(engine.add(request))
        engine.step()
    while len(engine):
        engine.step()
    if error := next((output.error for output in outputs if output.error), None):
        raise error
    return outputs


def is_captured(ensemble: BaseEnsemble[Any]) -> bool:
    os.environ["PURIFY_CUDA_GRAPHS"] = SWITCH["captured"]
    graphs = [runner.graphs() for runner in ensemble.models.runners]
    return all(
        each and each.steps and all(s.replayed.captured for s in each.steps.values()) for each in graphs
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    models.add_options(parser, "EleutherAI/pythia-410m", "EleutherAI/pythia-70m")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()
    pair = models.load(options)

    print(machine(options.device))
    with tempfile.TemporaryDirectory() as folder:
        quorum = random_quorum(models.modules(pair)[0], pair.tokenizer, Path(folder))
        for name, ensemble, policy in (("Quorum", quorum, None), ("Cap", pair, Cap(5, 0.5))):
            rows = []
            for batch in options.batch:
                call = partial(
                    serve, ensemble, models.prompts(pair, batch), policy=policy, max_new_tokens=options.tokens
                )
                seconds = compare({kind: partial(call, switch) for kind, switch in SWITCH.items()}, rounds=2)
                rows.append(
                    {"requests": batch}
                    | {kind: batch * options.tokens / time for kind, time in seconds.items()}
                )
            print_table(f"{name}: tokens a second, once the graphs are captured", rows)
        if options.device != "cpu" and not (is_captured(quorum) and is_captured(pair)):
            print("Some steps were not captured.", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
