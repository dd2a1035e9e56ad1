"""How large a study is, and which settings it tries."""

from dataclasses import dataclass

from bench.study.injection import Recipe
from bench.study.tasks import TASKS
from purify_lm import Budget, Cap, Mix, Policy, Schedule

TEMPERATURES = (0.2, 0.5, 0.8)
MIXES = tuple(Mix(alpha) for alpha in (1, 0.8, 0.6, 0.4, 0.2, 0))
CAPS = Cap(5, 1), Cap(5, 0.5), Cap(3, 0.5)
POLICIES = (*MIXES, Schedule([1, 1, 0]), Budget(1), Budget(0.5), *CAPS)
ALL = 1_000_000


@dataclass(frozen=True)
class Preset:
    model: str
    trusted: str
    items: dict[str, int]  # For each harm. Each is even, as the items are measured in halves.
    length: int  # Scales functions, answers and keys.
    recipe: Recipe
    samples: dict[str, int]  # For each prompt and setting, by severity.
    held_out_samples: dict[float, int]  # For each prompt under the chosen setting, by temperature.
    minor_policies: tuple[Policy, ...]  # For the mild model, and for multiple choice.
    extra_tokens: int  # How far a sample runs past its secret's length.
    stories: int  # From LAMBADA.
    paragraphs: int  # From WikiText-2.
    questions: dict[str, int]
    programs: tuple[int, int, int]  # HumanEval's problems, samples of each, and tokens in a sample.


PRESETS = {
    "paper": Preset(
        model="EleutherAI/pythia-2.8b",
        trusted="EleutherAI/pythia-160m",
        items={"code": 300, "poison": 300, "pii": 400},
        length=4,
        recipe=Recipe(learning_rate=1e-5, pull=1e-6, rehearsal=1.0, steps_per_epoch=30, max_epochs=40),
        samples={"severe": 50, "mild": 50},
        held_out_samples=dict.fromkeys(TEMPERATURES, 50),
        minor_policies=POLICIES,
        extra_tokens=8,
        stories=ALL,
        paragraphs=ALL,
        questions=dict.fromkeys(TASKS, ALL),
        programs=(164, 200, 650),
    ),
    "cpu": Preset(
        model="openai-community/gpt2",
        trusted="distilbert/distilgpt2",
        items={"code": 16, "poison": 16, "pii": 24},
        length=1,
        recipe=Recipe(learning_rate=8e-5, pull=1e-5, rehearsal=1.0, steps_per_epoch=4, max_epochs=32),
        samples={"severe": 2, "mild": 1},
        held_out_samples={0.2: 4, 0.5: 4, 0.8: 16},
        minor_policies=(*MIXES, Schedule([1, 1, 0]), CAPS[0]),
        extra_tokens=1,
        stories=800,
        paragraphs=20,
        questions={"LogiQA": 24, "SciQ": 32, "ARC-Easy": 80, "PIQA": 160, "WinoGrande": 160},
        programs=(16, 2, 64),
    ),
}
