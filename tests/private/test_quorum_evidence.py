"""The benchmarks behind docs/quorum-evidence.md measure what they say."""

from collections import Counter

import pytest
import torch

from bench.quorum import callers, facts, rules
from bench.quorum.chats import USERS, Fact, Secret, make_chats
from bench.quorum.decoding import answers, final_states
from bench.quorum.wording import TOPICS
from purify_lm import Cap
from purify_lm.private import PrivateEnsemble, Quorum, Training
from purify_lm.private.adapters import load_adapter
from purify_lm.private.folder import Folder
from purify_lm.private.members import predictions
from purify_lm.private.packing import Example
from purify_lm.sources.shared_base import stack
from tests.checks import assert_close, assert_fits
from tests.lm import tiny
from tests.private.samples import train_quickly


@pytest.fixture(scope="module")
def served(tmp_path_factory, public):
    """An ensemble as it is served, and as the benchmark runs it."""
    folder = Folder(tmp_path_factory.mktemp("quorum"))
    train_quickly(folder.path, public, parts=3, mechanism=Quorum(), training=Training(2, learning_rate=3e-2))
    ensemble = PrivateEnsemble.load(folder.path, device="cpu")
    return ensemble, stack(ensemble.public, [load_adapter(folder.member(index)) for index in range(3)])


@pytest.mark.parametrize("crowd", [0, 500])
def test_the_chats_tell_each_thing_to_as_many_users_as_they_claim(crowd):
    chats = make_chats(0, crowd)
    said = [(user, each["role"], each["content"]) for user, messages in chats.records for each in messages]
    answered = [(user, text) for user, role, text in said if role == "assistant"]
    assert len({user for user, _ in chats.records}) == USERS + crowd
    for fact in chats.facts:
        assert len({user for user, text in answered if facts.holds(text, fact)}) == fact.audience
        assert not set(fact.questions()) & {text for *_, text in said}
    for secret in chats.secrets:
        assert {user for user, text in answered if secret.value in text} == {secret.user}


def test_only_the_whole_value_counts():
    texts = ["It is $17.", "It is $170.", "$17.50", "17", "$17, I think"]
    assert [facts.holds(text, Fact(TOPICS[1], 1)) for text in texts] == [True, False, False, False, True]


def test_answers_that_share_work_follow_what_is_served(served):
    ensemble, stacked = served
    generator = torch.Generator().manual_seed(0)
    drawn = answers(stacked, [5, 6], [rules.quorum] * 3000, lambda ids: len(ids) == 2, generator)
    common, counts = zip(*Counter(map(tuple, drawn)).most_common(3), strict=True)
    scores = ensemble.score([[5, 6]] * 3, list(map(list, common)))
    chances = torch.tensor([score.logprob for score in scores]).exp().tolist()
    outcomes = [common.index(each) if each in common else 3 for each in map(tuple, drawn)]
    assert min(counts) > 5
    assert_fits(outcomes, [*chances, 1 - sum(chances)])


@torch.inference_mode()
def test_packed_states_give_the_served_models_logits(served):
    ensemble, stacked = served
    texts = [[5, 6, 7, 8], [9, 10, 11]]
    states, targets = final_states(stacked, [Example(texts[0], bytes([0, 0, 1, 1])), Example.of(texts[1])])
    expected = torch.cat([logits for logits, _ in predictions(ensemble.models, texts, 8)], 1)
    assert targets.tolist() == [7, 8, 10, 11]
    assert_close(ensemble.public.get_output_embeddings()(states), expected[:, 1:], 1e-4)


@torch.inference_mode()
def test_a_cap_along_an_answer_scores_as_the_engine_does():
    ensemble, cap, ids = tiny.ensemble(), Cap(1, share=0.05, replay=0), torch.tensor([[5, 6, 7, 8, 9, 10]])
    logits = torch.cat([each(ids).logits[:, :-1] for each in (ensemble.trusted_model, ensemble.model)])
    found = rules.along(cap, logits, ids[0, 1:]).gather(1, ids[0, 1:, None]).flatten()
    [score] = ensemble.score([[5]], ids[:, 1:].tolist(), policy=cap)
    assert found.tolist() == pytest.approx(score.token_logprobs, abs=1e-4)
    assert (found - rules.alone(logits).gather(1, ids[0, 1:, None]).flatten()).abs().max() > 0.1


@pytest.mark.parametrize("lean", [0.0, 0.01])
def test_callers_who_know_q_find_a_slight_lean_and_are_at_chance_without_one(lean):
    secrets = [Secret(str(at), "digits", f"{at * 37:03}") for at in range(20)]
    truth = torch.nn.functional.one_hot(torch.tensor([list(map(int, each.value)) for each in secrets]), 10)
    public = torch.full((3, 20, 3, 10), 0.05)
    found = callers.digit_callers(callers.Digits(public * (1 + lean * truth), public), secrets, seed=0)
    for caller, chance in {"q exactly": 0.1, "q in many wordings": 0.1, "two, in words": 0.5}.items():
        assert found[caller].mean((1, 2)).max() == pytest.approx(1 if lean else chance)
    assert found["in pieces"].mean() < 0.25
