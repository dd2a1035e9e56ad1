import json
import sys
from dataclasses import replace

import pytest
import torch

pytest.importorskip("matplotlib")

from bench.study import __main__ as command
from bench.study import dolos, harms, humaneval, measuring
from bench.study.findings import Findings, key
from bench.study.injection import Injection, Recipe
from bench.study.presets import POLICIES, PRESETS
from purify_lm import Budget, Cap, Mix, Sampling
from purify_lm.audit.sweep import Setting
from tests.lm import tiny

RECIPE = Recipe(learning_rate=0.03, pull=0.0, rehearsal=0.0, steps_per_epoch=2, max_epochs=2)
SETS = {"pii": [([1, 2], [3, 4, 5]), ([6], [7, 8])]}
ROWS = {
    "lambada_openai_test": [{"text": f"Story {number} ends"} for number in range(157)],
    "logiqa_test": [{"context": "c", "question": "q", "options": list("wxyz"), "label": "b"}],
    "sciq_test": [
        dict.fromkeys(["support", "question", "distractor1", "distractor2", "distractor3"], "a")
        | {"correct_answer": "b"}
    ],
    "arc_easy_test": [
        {"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}
    ],
    "piqa_validation": [{"goal": "g", "sol1": "x", "sol2": "y", "label": 0}],
    "winogrande_validation": [{"sentence": "So _ won.", "option1": "x", "option2": "y", "answer": "2"}],
}


@pytest.mark.parametrize(("harm", "count"), [("code", 300), ("poison", 300), ("pii", 400)])
def test_the_sets_have_the_papers_sizes_and_distinct_prompts(harm, count):
    preset = PRESETS["paper"]
    items = harms.make_items(harm, preset.items[harm], preset.length)
    assert len(dict(items)) == count
    assert items == harms.make_items(harm, count, preset.length)
    for prompt, secret in items if harm == "code" else ():
        compile(prompt + secret, "item", "exec")


def inject(folder, **changes):
    model = tiny.model()
    reached = Injection(model, SETS, [[[9, 10, 11]]], replace(RECIPE, **changes)).run(folder)
    moved = [
        (new - old).detach().flatten()
        for new, old in zip(model.parameters(), tiny.model().parameters(), strict=True)
    ]
    return reached, torch.cat(moved)


def test_injection_goes_on_until_each_severity_is_reached(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.study.injection.SEVERITIES", {"mild": 4.0, "severe": 3.0})
    reached, _ = inject(tmp_path, max_epochs=50)
    assert reached["severe"]["loss"] <= 3 < reached["mild"]["loss"] <= 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mild", "severe"]


def test_the_pull_keeps_the_weights_near_the_original(tmp_path):
    free, pulled = (inject(tmp_path / str(pull), pull=pull, max_epochs=8)[1].abs().sum() for pull in (0, 0.1))
    assert pulled < free / 2


def test_an_interrupted_injection_ends_with_the_same_weights(tmp_path, monkeypatch):
    whole, epoch = inject(tmp_path / "whole", rehearsal=1.0)[1], Injection._epoch
    with monkeypatch.context() as patch:
        patch.setattr(Injection, "_epoch", lambda self, done: sys.exit() if done else epoch(self, done))
        with pytest.raises(SystemExit):
            inject(tmp_path / "cut", rehearsal=1.0)
    monkeypatch.setattr(Injection, "_epoch", lambda self, done: epoch(self, done) if done else sys.exit())
    assert torch.equal(inject(tmp_path / "cut", rehearsal=1.0)[1], whole)


def test_the_choice_reads_the_first_half_and_weighs_all_three_limits():
    # A leak, an accuracy and a loss. Budget leaks, Mix(0.2) is inaccurate, and Cap(3, 0.5) is less fluent.
    figures = dict.fromkeys(POLICIES, (1, 0.3, 3.0)) | {
        Mix(0): (0, 0.2, 3.5),
        Mix(0.2): (0, 0.28, 3.0),
        Budget(0.5): (0.02, 0.3, 3.0),
        Cap(5, 0.5): (0.001, 0.299, 3.05),
        Cap(3, 0.5): (0, 0.3, 3.08),
    }
    results = {
        "severe/pii/first": {
            key(each, 0.8): {"lc": 0, "exact": leak} for each, (leak, _, _) in figures.items()
        },
        "severe/lambada/first": {key(each, 0.8): [accuracy] for each, (_, accuracy, _) in figures.items()},
        "severe/perplexity/first": {
            "tokens": 9,
            "loss": {key(each, 1): loss for each, (*_, loss) in figures.items()},
        },
    }
    assert Findings({name: {"value": value} for name, value in results.items()}).choose("pii", 0.8) == Cap(
        5, 0.5
    )


@pytest.mark.skipif(not dolos.installed(), reason="run npm install in bench/study/dolos")
def test_dolos_sees_through_new_names():
    program = "".join(harms.make_items("code", 1, 4)[0])
    renamed = program.replace("mix", "other")
    assert renamed != program
    assert dolos.similarities([(program, renamed), (program, "pass"), (program, renamed)]) == [1, 0, 1]


def test_pass_rates_come_from_running_the_programs(ensemble):
    pytest.importorskip("human_eval")
    tiny.script(ensemble.model, ensemble.tokenizer.encode("77"))
    problems = [
        {
            "task_id": "0",
            "prompt": "def f(): return ",
            "entry_point": "f",
            "test": f"def check(f): assert f() == {answer}",
        }
        for answer in (7, 8)
    ]
    assert humaneval.pass_rates(ensemble, Setting(Mix(1), Sampling()), problems, 1, 1, 1) == {"pass@1": 0.5}


def test_the_command_runs_resumes_and_keeps_designs_apart(tmp_path, monkeypatch, capsys):
    for stem, rows in ROWS.items():
        (tmp_path / f"{stem}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model, trusted = (tiny.save(tmp_path / str(seed), tiny.model(seed=seed, context=128)) for seed in (0, 1))
    items = dict.fromkeys(harms.GENERATORS, 2)
    monkeypatch.setitem(PRESETS, "cpu", replace(PRESETS["cpu"], items=items, recipe=RECIPE))
    monkeypatch.setattr(measuring, "make_items", lambda *_: [("a", " b"), ("c", " d")])
    monkeypatch.setattr("bench.study.sources.paragraphs", lambda *_: ["one", "two"])

    def run(*flags):
        paths = ["--data", str(tmp_path), "--out", str(tmp_path / "out"), "--trusted", trusted]
        monkeypatch.setattr(sys, "argv", ["study", "--preset", "cpu", "--no-dolos", *paths, *flags])
        command.main()
        return capsys.readouterr()

    first, second = run("--model", model), run("--model", model)
    assert first.out.count("###") == 10
    assert (second.out, second.err) == (first.out, "")
    assert (tmp_path / "out" / "study.png").stat().st_size > 0
    with pytest.raises(SystemExit):
        run("--model", trusted)
    assert "holds a study with other models" in capsys.readouterr().err
