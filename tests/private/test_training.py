from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from purify_lm.private import Training, body, training
from purify_lm.private.adapters import load_adapter, train_adapter
from purify_lm.private.body import Body
from purify_lm.private.packing import NO_TARGET, Example, collate, pack
from purify_lm.private.partition import Record, check_records, member_of, partition
from tests.checks import assert_close, assert_fits
from tests.lm import tiny
from tests.private.samples import QUICK

CPU = torch.device("cpu")


@given(st.lists(st.lists(st.integers(0, 99), max_size=30)), st.integers(1, 4), st.integers(1, 12))
def test_packing_keeps_every_target_once_and_within_the_shape(documents, rows, length):
    seen = Counter()
    for packed in pack(
        (piece for ids in documents for piece in Example.of(ids).pieces(length)), rows, length
    ):
        tokens, _, targets = collate(packed, CPU)
        assert tokens.shape[0] <= rows
        assert tokens.shape[1] <= length
        real = targets != NO_TARGET
        seen.update(zip(tokens[real].tolist(), targets[real].tolist(), strict=True))
    assert seen == Counter(pair for document in documents for pair in pairwise(document))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_packed_batch_has_the_gradient_of_its_documents_taken_alone(architecture, monkeypatch):
    monkeypatch.setattr(training, "HEAD_CHUNK", 4)
    documents = [[1, 2, 3, 4, 5, 6], [7, 8, 9], [10, 11], [12, 13, 14, 15]]
    ours, plain = tiny.model(architecture), tiny.model(architecture)
    (rows,) = pack(map(Example.of, documents), 2, 8)
    loss = training.backward(Body(ours), rows)
    expected = sum(
        plain(ids, labels=ids).loss * (ids.numel() - 1) for ids in (torch.tensor([d]) for d in documents)
    )
    (expected / 11).backward()
    assert loss == pytest.approx(expected.item() / 11, rel=1e-5)
    for weight, other in zip(ours.parameters(), plain.parameters(), strict=True):
        assert_close(weight.grad, other.grad)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_an_adapter_learns_and_leaves_the_model_as_it_was(tmp_path, bfloat16):
    model, losses = tiny.model(), []
    settings = Training(epochs=30, learning_rate=0.02, layers=2, bfloat16=bfloat16)
    assert train_adapter(
        model, [[1, 2, 3, 4]], settings, 0, tmp_path / "a", lambda *step: losses.append(step[2])
    )
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(model.state_dict(), tiny.model().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("documents", "rate", "finite"), [([], 1e-3, True), ([[1, 2, 3]], 1e30, False)])
def test_an_empty_or_diverged_adapter_is_the_public_model(tmp_path, documents, rate, finite):
    settings = replace(QUICK, learning_rate=rate, max_steps=3)
    assert train_adapter(tiny.model(), documents, settings, 0, tmp_path / "a") == finite
    assert {float((down @ up).abs().max()) for down, up in load_adapter(tmp_path / "a").values()} == {0}


def test_only_the_tokens_that_carry_loss_reach_the_head():
    model, ids = tiny.model(), [1, 2, 3, 4, 5, 6, 7]
    expected = model(torch.tensor([ids]), labels=torch.tensor([[-100, -100, -100, 4, -100, 6, 7]])).loss
    rows = []
    tiny.edit_logits(model, lambda logits: rows.append(len(logits)))
    loss = training.backward(Body(model), [[Example(ids, bytes([0, 0, 0, 1, 0, 1, 1]))]])
    assert (loss, rows) == (pytest.approx(expected.item(), rel=1e-5), [3])
    assert [piece.ids for piece in Example(ids, bytes([1, 0, 0, 0, 0, 1, 0])).pieces(2)] == [[5, 6, 7]]


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "neo"])
def test_frozen_layers_run_once_and_change_nothing(architecture, tmp_path, monkeypatch):
    model, calls = tiny.model(architecture), []
    lowest = body.decoder_layers(model)[0]
    lowest.mlp.register_forward_hook(lambda *_: calls.append(1))
    documents = [list(range(start, start + start % 5 + 3)) for start in range(1, 9)]
    settings = Training(epochs=3, learning_rate=1e-2, batch_size=2, sequence_length=12, layers=1)
    train_adapter(model, documents, settings, 0, tmp_path / "kept")
    once = len(calls)
    monkeypatch.setattr(body, "CACHE_BYTES", 0)
    train_adapter(model, documents, settings, 0, tmp_path / "plain")
    kept, plain = (load_adapter(tmp_path / name) for name in ("kept", "plain"))
    assert len(calls) - once > 2 * once
    assert all(".1." in name for name in kept)
    for name, (down, up) in kept.items():
        assert (down @ up).abs().max() > 0.01
        assert_close(down @ up, plain[name].down @ plain[name].up, 1e-3)


def test_prose_gets_one_pass_and_answers_that_recur_get_five():
    prose = [Example.of(range(start, start + 20)) for start in range(0, 400, 20)]
    questions = [Example([1, 2, 3, 4, 5, start], bytes([0, 0, 0, 0, 0, 1])) for start in range(20)]
    mixed = [*prose[:15], *[prose[15]] * 5]
    assert list(map(training.default_epochs, [[], prose, questions, mixed, prose * 2])) == [1, 1, 1, 3, 5]


def test_by_default_every_layer_is_adapted_at_a_rate_that_falls_with_the_steps(tmp_path, monkeypatch):
    seen, step = [], torch.optim.AdamW.step

    def noting(optimizer):
        seen.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"][0]))
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", noting)
    for epochs, rate, peak in [(9, None, (0.003, 0.5)), (144, None, (0.0015, 0.5)), (10, 0.01, (0.01, 0.9))]:
        seen.clear()
        folder = tmp_path / str(epochs)
        train_adapter(tiny.model(), [[1, 2, 3]], Training(epochs, learning_rate=rate), 0, folder)
        assert max(seen) == pytest.approx(peak)
        assert {name.split(".")[2] for name in load_adapter(folder)} == {"0", "1"}


def test_a_members_extra_strength_fades_with_more_text():
    sizes = 0, 4096, 16_384, 2_560_000
    found = [training.quorum_strength([Example.of(range(size))]) for size in sizes]
    assert found == pytest.approx([1.25, 1.25, 1.125, 1.01])


def test_text_that_spells_a_special_token_stays_text():
    (ids,) = training.tokenize(tiny.tokenizer(), [f"a{tiny.END}b", " "])
    assert ids.index(0) == len(ids) - 1 == len(tiny.END) + 2


def test_users_are_spread_evenly_and_by_the_key():
    first, second = ([member_of(str(user), key, 6) for user in range(3000)] for key in (b"one", b"two"))
    assert_fits([6 * a + b for a, b in zip(first, second, strict=True)], [1] * 36)


@pytest.mark.parametrize("names", [("7", 7, " 7\t"), ("zo\xeb li", "Zoe\u0308 Li", "ZO\xcb\xa0 LI")])
def test_all_of_a_users_records_go_to_one_half_however_the_name_is_typed(names):
    records = check_records([*zip(names, "abc", strict=True), (names[0], "  ")])
    assert [half for half in partition(records, b"key", 16) if half] == [
        [Record(names[0], text) for text in "abc"]
    ]


@pytest.mark.parametrize("record", [("", "a"), (None, "a"), (1.5, "a"), ("u", None), ("u", "\ud800")])
def test_a_bad_record_is_named(record):
    with pytest.raises((ValueError, TypeError), match="record 2"):
        check_records([("u", "fine"), record])
