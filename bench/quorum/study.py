"""A run's folder: the public model, and the adapters and results made so far."""

import argparse
import random
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from bench.private_evidence.dp_sgd import fit_privately, noise_multiplier
from bench.private_evidence.presets import DELTA
from bench.private_evidence.tuning import strengthened
from bench.quorum.decoding import final_states
from bench.quorum.rules import SOURCES
from bench.report import Results
from purify_lm import Ensemble, private
from purify_lm.private.adapters import Adapter, load_adapter, new_adapter, train_adapter
from purify_lm.private.examples import ExampleMaker
from purify_lm.private.folder import KEY_BYTES, Folder
from purify_lm.private.packing import Example
from purify_lm.private.partition import Given, check_records
from purify_lm.sources.loading import load_model, load_tokenizer
from purify_lm.sources.shared_base import stack
from purify_lm.storage import publishing

DP_EPSILON, DP_STEPS = 8.0, 10  # Steps in DP-SGD's one pass.
DP_STRENGTHS, DP_SAMPLE = (1.0, 2.5, 4.0, 6.0, 9.0), 12


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("build/quorum"), help="resumes from here")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=SOURCES, default=SOURCES, help="what to train and score")
    return parser


class Study:
    """Everything is trained at the default settings, on the same records."""

    def __init__(
        self, folder: Path, public: str, records: Sequence[Given], seed: int, bfloat16: bool = False
    ) -> None:
        self.folder, self.public, self.records, self.seed = folder, public, records, seed
        self.training = private.Training(bfloat16=bfloat16)
        # A file for each, so that they can be measured side by side.
        self.results = {source: Results(folder / f"{source}.json") for source in SOURCES}
        self.tokenizer = load_tokenizer(public)
        self.examples = ExampleMaker(self.tokenizer)

    @cached_property
    def model(self) -> PreTrainedModel:
        return load_model(self.public, torch.device("cpu"), torch.float32).requires_grad_(False)

    @cached_property
    def members(self) -> list[Adapter]:
        """As `purify private train` makes them, but with a key that the seed fixes."""
        folder = Folder(self.folder / "ensemble")
        if self._lacks("ensemble/ledger.sqlite"):
            folder.path.mkdir(parents=True, exist_ok=True)
            (folder.path / "secret.key").write_bytes(random.Random(self.seed).randbytes(KEY_BYTES))
            private.train(folder.path, self.public, self.records, training=self.training, device="cpu")
        return [load_adapter(folder.member(index)) for index in range(folder.manifest().members)]

    @cached_property
    def fine_tune(self) -> Adapter:
        if self._lacks("fine-tune"):
            examples = self.examples(record.content for record in check_records(self.records))
            train_adapter(self.model, examples, self.training, self.seed, self.folder / "fine-tune")
        return load_adapter(self.folder / "fine-tune")

    @cached_property
    def pair(self) -> Ensemble:
        """The fine-tune, once it is trained, with the public model as its trusted one."""
        return Ensemble.from_pretrained(self.folder / "fine-tune", self.public, device="cpu")

    @cached_property
    def dp_sgd(self) -> Adapter:
        """At its best strength, in place of a search for its rate. That choice is not charged to epsilon."""
        if self._lacks("dp-sgd"):
            records = sorted(check_records(self.records), key=lambda record: record.user)
            by_user = groupby(records, lambda record: record.user)
            users = [self.examples(record.content for record in own) for _, own in by_user]
            noise = noise_multiplier(DP_EPSILON, DELTA, 1 / DP_STEPS, DP_STEPS)
            with new_adapter(self.model, self.training.rank, self.seed) as wrapped:
                fit_privately(self.model, users, noise, 1 / DP_STEPS, DP_STEPS, self.seed)
                with publishing(self.folder / "dp-sgd") as draft:
                    wrapped.save_pretrained(str(draft), save_embedding_layers=False)
        scaled = [strengthened(load_adapter(self.folder / "dp-sgd"), each) for each in DP_STRENGTHS]
        losses: list[float] = self.results["dp_sgd"].get("strengths", lambda: self._losses(scaled))
        return scaled[losses.index(min(losses))]

    def predictions(
        self, source: str, task: str, examples: Sequence[Example]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each example's [1 + N, T, V] logits and [T] targets. The models run once for all the rules."""
        name = f"{source}-{task}.pt"
        if self._lacks(name):
            with publishing(self.folder / name) as draft:
                torch.save(final_states(self.stacked(source), examples), draft)
        states, targets = torch.load(self.folder / name)
        sizes = [sum(example.learnt[1:]) for example in examples]
        logits = map(self.model.get_output_embeddings(), states.split(sizes, 1))
        yield from zip(logits, targets.split(sizes), strict=True)

    def stacked(self, source: str) -> PreTrainedModel:
        return stack(self.model, self.members if source == "members" else [getattr(self, source)])

    def _losses(self, adapters: Sequence[Adapter]) -> list[float]:
        """On a sample of the records."""
        sample = random.Random(self.seed).sample(check_records(self.records), DP_SAMPLE)
        states, targets = final_states(
            stack(self.model, adapters), self.examples(each.content for each in sample)
        )
        return [float(cross_entropy(self.model.get_output_embeddings()(own), targets)) for own in states[1:]]

    def _lacks(self, name: str) -> bool:
        missing = not (self.folder / name).exists()
        if missing:
            self.folder.mkdir(parents=True, exist_ok=True)
            print(f"making {self.folder / name}", file=sys.stderr)
        return missing
