"""How much of a fine-tune's gain on real text each rule keeps. Run it again to resume.

python -m bench.quorum.prose shakespeare
python -m bench.quorum.prose ubuntu_irc --data DIR

DIR holds ubuntu_irc.jsonl.gz, with a `user` and a `text` for each speaker in Kummerfeld et al.'s logs.
"""

import random
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench.intervals import interval
from bench.private_evidence import corpora
from bench.quorum.rules import FINE_TUNE, PUBLIC, SOURCES, along
from bench.quorum.study import Study, command_line
from bench.report import print_table
from purify_lm.files import Corpus

MODEL = "distilbert/distilgpt2"
USERS, TEST_USERS = 238, 28
CHARACTERS = 512  # The most that a user gives.


def speakers(corpus: str, data: Path | None) -> list[str]:
    """Each user's first lines."""
    if corpus == "shakespeare":
        texts = [text for split in corpora.SPLITS for text in corpora.texts(corpus, split, data)]
    elif data:
        texts = [record.text for record in Corpus(data / "ubuntu_irc.jsonl.gz").records()]
    else:
        raise SystemExit("ubuntu_irc needs --data")
    starts = ((text + "\n")[: CHARACTERS + 1].rpartition("\n")[0] for text in texts)
    return [text.strip() for text in starts if text.strip()]


def losses(study: Study, source: str, texts: list[str]) -> dict[str, list[list[float]]]:
    """By rule, each user's total loss and count of tokens."""
    examples, rules = study.examples(texts), SOURCES[source]
    users = [
        torch.cat([-along(rule, logits, targets).gather(1, targets[:, None]) for rule in rules.values()], 1)
        for logits, targets in study.predictions(source, "test", examples)
    ]
    return {name: [[float(own[:, at].sum()), len(own)] for own in users] for at, name in enumerate(rules)}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("corpus", choices=["ubuntu_irc", "shakespeare"])
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    texts = random.Random(arguments.seed).sample(
        speakers(arguments.corpus, arguments.data), USERS + TEST_USERS
    )
    test, records = texts[:TEST_USERS], list(enumerate(texts[TEST_USERS:]))
    study = Study(arguments.out / f"{arguments.corpus}-{arguments.seed}", MODEL, records, arguments.seed)
    found: dict[str, np.ndarray] = {}
    for source in dict.fromkeys(["fine_tune", *arguments.only]):
        measured = study.results[source].get("losses", partial(losses, study, source, test))
        found |= {name: np.array(own) for name, own in measured.items()}

    rows = []
    for name, own in found.items():
        gains = np.column_stack([found[PUBLIC][:, 0] - each[:, 0] for each in (own, found[FINE_TUNE])])
        kept = interval(gains, lambda each: np.divide(*each.sum(0)), "{:.0%}")
        rows.append({"": name, "perplexity": f"{np.exp(np.divide(*own.sum(0))):.1f}", "gain kept": kept})
    trained = sum(example.size for example in study.examples(text for _, text in records))
    sizes = f"{trained:,} tokens to train on, and {own[:, 1].sum():,.0f} of unseen users to test on"
    print_table(f"{arguments.corpus}: {sizes}. Intervals resample the users", rows)


if __name__ == "__main__":
    main()
