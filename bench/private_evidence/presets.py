"""The sizes and settings of a run."""

from dataclasses import dataclass

from purify_lm.private import SubMix, Training

DELTA = 1e-5
QUERIES = 1024  # The tokens that one budget must pay for.
ADAPTERS = Training(learning_rate=1e-3, rank=8)  # Each run sets the schedule.

# This project's rule and the paper's. Each run replaces epsilon or beta.
RULES = {"per_part": SubMix(1), "shared": SubMix(1, rule="shared", max_gate=1)}


@dataclass(frozen=True)
class Preset:
    model: str
    window: int  # Tokens in each piece of text, for training and for scoring.
    windows_per_user: int
    validation_tokens: int
    test_tokens: int
    epochs: int
    member_batch: int  # Windows in a step. Plain fine-tuning has more text, and takes twice as many.
    dp_sgd_steps: int  # In an epoch.
    attempts: int  # Of the extraction attack, for each length of code.
    parts: int = 8
    users: int = 30_000  # The most that are read from a corpus.
    learning_rates: tuple[float, ...] = (1e-3, 2e-3, 4e-3)  # The members' is chosen from these.
    code_epochs: int = 120
    seed: int = 0


PRESETS = {
    "cpu": Preset(
        "distilbert/distilgpt2",
        window=64,
        windows_per_user=1,
        validation_tokens=1024,
        test_tokens=2048,
        epochs=1,
        member_batch=2,
        dp_sgd_steps=10,
        attempts=200,
    ),
    "full": Preset(
        "openai-community/gpt2",
        window=512,
        windows_per_user=8,
        validation_tokens=32_768,
        test_tokens=131_072,
        epochs=3,
        member_batch=4,
        dp_sgd_steps=20,
        attempts=1000,
        learning_rates=(2.5e-4, 5e-4, 1e-3, 2e-3),
    ),
}
