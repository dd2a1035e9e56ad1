"""`purify private train` with no mechanism named, and what it takes beside users' records."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import purify_ext
from purify_lm import InputError
from purify_lm.private import PrivateEnsemble, Quorum, SubMix, Training, assemble, report, reporting, update
from purify_lm.private.adapters import load_adapter
from purify_lm.private.examples import ExampleMaker
from purify_lm.private.folder import Folder
from purify_lm.private.members import predictions
from purify_lm.private.partition import member_of
from purify_lm.sources.loading import load_model
from tests.checks import assert_close
from tests.lm import tiny
from tests.private.samples import CHATML, RECORDS, chat, chat_tokenizer, train_quickly
from tests.private.test_cli import purify  # noqa: F401

CHATS = [(f"user {number}", chat(f"Q{number}", "abab")) for number in range(24)]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("chatty"), tiny.model(vocab_size=259), chat_tokenizer())


@pytest.fixture
def command(purify, chatty, tmp_path):  # noqa: F811
    def run(rows, *flags):
        (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
        source = ["--public", chatty, "--data", tmp_path / "chats.jsonl", "--out", tmp_path / "bot"]
        return purify("train", *source, *flags)

    return run


def train_three(folder, public, records=CHATS, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "secret.key").write_bytes(bytes(32))
    return train_quickly(folder, public, records, **{"mechanism": Quorum(), "parts": 3} | changes)


def weights(folder):
    return [file.read_bytes() for file in sorted(folder.glob("members/*/*.safetensors"))]


def test_three_flags_train_seven_members_and_report(command, tmp_path):
    code, out, err = command([{"user": user, "messages": messages} for user, messages in CHATS * 2])
    manifest, ledger = Folder(tmp_path / "bot").open()
    assert (code, manifest.mechanism, manifest.members, ledger.balance().spent) == (0, Quorum(4), 7, ())
    assert "48 conversations" in err
    assert "The public model's is" in out
    assert PrivateEnsemble.load(tmp_path / "bot").generate([chat("Q")], max_new_tokens=1)[0].token_ids


@pytest.mark.filterwarnings("ignore:24 users are too few")
def test_quorums_members_are_stronger_than_trained_and_so_are_those_of_an_update(public, tmp_path):
    records = [(user, f"text {number}") for number, (user, _) in enumerate(CHATS)]
    train_three(tmp_path / "quorum", public, records, parts=4)
    train_three(tmp_path / "submix", public, records, parts=2, mechanism=SubMix(1))  # The same four groups.
    before = weights(tmp_path / "quorum")
    strong, plain = (load_adapter(Folder(tmp_path / name).member(0)) for name in ("quorum", "submix"))
    for name, (down, up) in plain.items():
        assert up.abs().max() > 1e-3
        assert_close(strong[name].down @ strong[name].up, 1.25 * down @ up)
    update(tmp_path / "quorum", records, retrain_all=True)
    assert weights(tmp_path / "quorum") == before


def test_the_user_field_is_named_and_never_guessed(command, tmp_path):
    rows = [{"meta": {"customer": user}, "messages": messages} for user, messages in CHATS]
    code, _, err = command(rows)
    assert (code, (tmp_path / "bot").exists()) == (2, False)
    assert "--user-field" in err
    assert "Its other fields are meta.customer" in err
    assert (
        "line 3 has no 'meta.customer'"
        in command([*rows[:2], {"text": "a"}], "--user-field=meta.customer")[2]
    )
    code, _, err = command(rows, "--user-field=meta.customer", "--parts=3", "--quorum=3", "--max-steps=1")
    assert (code, "fewer than 7 members often agree by coincidence" in err) == (0, True)
    assert Folder(tmp_path / "bot").manifest().mechanism == Quorum(3)


def test_later_runs_keep_the_user_field_and_the_settings(command, purify, tmp_path):  # noqa: F811
    rows = [
        {"id": user, "user": f"visit {at}", "messages": each} for at, (user, each) in enumerate(CHATS * 2)
    ]
    assert command(rows, "--user-field=id", "--parts=3", "--max-steps=1", "--rank=2")[0] == 0
    first = weights(tmp_path / "bot")
    assert command(rows, "--user-field=id", "--parts=3")[0] == 0
    code, out, _ = purify("update", tmp_path / "bot", "--data", tmp_path / "chats.jsonl")
    assert (code, "Users added: 0. Changed: 0. Removed: 0." in out) == (0, True)
    assert weights(tmp_path / "bot") == first


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([f"What is my number, for order {at}" for at in range(24)], "seems to hold messages"),
        ([f"Order {at}?" for at in range(24)], "seems to hold messages"),
        ([*range(23), "17.0"], "'17' and '17.0' seem to be one person"),
        (["ann", *range(22), "a\u200bnn"], "seem to be one person"),
    ],
)
def test_one_person_is_not_taken_for_several(command, tmp_path, names, cause):
    code, _, err = command([{"customer": "ann", "user": name, "bot": "It is 2804."} for name in names])
    assert (code, cause in err, (tmp_path / "bot").exists()) == (2, True, False)


@pytest.mark.parametrize("owner", [{"id": "ann"}, {"user": "ann"}])
def test_shared_records_have_no_user_by_either_name(command, tmp_path, owner):
    (shared := tmp_path / "shared.jsonl").write_text(json.dumps(owner | {"text": "It is 2804."}))
    rows = [{"id": user, "messages": messages} for user, messages in CHATS]
    assert "line 1 has a user" in command(rows, "--user-field=id", "--shared", shared)[2]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--parts", 13], "at least 26 users for 13 parts, and the data has 24"),
        (["--parts", 33], "from 2 to 32"),
        (["--quorum", 3], "majority of the 7 parts, 4 to 7, not 3"),
        (["--quorum", 8], "4 to 7, not 8"),
        (["--temperature", 1], "--temperature does not go with --mechanism quorum"),
        (["--epsilon", 1, "--quorum", 4], "--quorum does not go with --mechanism submix"),
        (["--mechanism", "submix"], "needs --epsilon"),
        (["--shared", "chats.jsonl"], "line 1 has a user"),
    ],
)
def test_what_cannot_work_is_refused_before_training(command, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    code, _, err = command([{"user": user, "messages": messages} for user, messages in CHATS], *flags)
    assert (code, (tmp_path / "bot").exists()) == (2, False)
    assert cause in err


def test_a_conversation_that_the_template_refuses_stops_the_run_before_it_starts(tmp_path):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}" + CHATML
    public = tiny.save(tmp_path / "public", tiny.model(vocab_size=259), chat_tokenizer(strict))
    odd = ("zed", [{"role": "system", "content": "Be brief"}, *chat("a", "b")])
    with pytest.raises(InputError, match="message 1 of a conversation of 'zed': No system"):
        train_quickly(tmp_path / "bot", public, [*CHATS, odd], mechanism=Quorum())
    assert not (tmp_path / "bot").exists()


def test_a_user_changes_one_member_and_shared_records_change_them_all(chatty, tmp_path):
    whole = Training(epochs=1, rank=2)
    train_three(bot := tmp_path / "bot", chatty, shared=["Fees", chat("a", "b")], training=whole)
    first = weights(bot)
    with pytest.raises(InputError, match="give them again, with --shared"):
        update(bot, CHATS)
    done = update(bot, CHATS[1:], shared=[chat("a", "b"), "Fees"])
    assert (done.removed, done.members) == (1, [member_of("user 0", bytes(32), 3)])
    assert [old != new for old, new in zip(first, weights(bot), strict=True)].count(True) == 1
    done = update(bot, CHATS, shared=[])
    assert (done.added, done.changed, done.removed, done.members) == (1, 0, 0, [0, 1, 2])
    train_three(tmp_path / "plain", chatty, training=whole)
    assert weights(bot) == weights(tmp_path / "plain")
    assert not set(first) & set(weights(bot))


@torch.no_grad()
def test_the_report_scores_each_user_without_their_own_member(chatty, tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "SHARE", 1)
    train_three(tmp_path, chatty, training=Training(epochs=8, learning_rate=1e-2))
    model, rows = load_model(chatty, CPU, torch.float32), []
    for user, messages in CHATS:
        (example,) = ExampleMaker(chat_tokenizer())([messages])
        ids, learnt = torch.tensor([example.ids]), torch.tensor(list(example.learnt[1:])).bool()
        public = model(ids).logits[0, :-1][learnt]
        members = [public] * 3
        for index in {0, 1, 2} - {member_of(user, bytes(32), 3)}:
            wrapped = PeftModel.from_pretrained(model, Folder(tmp_path).member(index))
            members[index] = wrapped(input_ids=ids).logits[0, :-1][learnt]
            wrapped.unload()
        at = range(len(public)), ids[0, 1:][learnt]
        served = purify_ext.reference.quorum_logprobs(public, torch.stack(members))
        agreed = [len(set(choices)) < 3 for choices in torch.stack(members).argmax(-1).T.tolist()]
        rows.append(torch.column_stack([-served[at], -public.log_softmax(-1)[at], torch.tensor(agreed)]))
    found, expected = report(tmp_path, CHATS), torch.cat(rows)
    assert found.tokens == len(expected)
    assert [found.loss, found.public_loss, found.agreement] == pytest.approx(expected.mean(0).tolist(), 1e-3)
    assert found.loss < found.public_loss


def test_submix_trains_on_conversations(chatty, tmp_path):
    train_quickly(tmp_path, chatty, CHATS * 2 + RECORDS, mechanism=SubMix(8))
    assert report(tmp_path, CHATS).tokens % len("abab|") == 0
    assert Folder(tmp_path).open()[1].balance().tokens == 0


def own_adapter(folder, public, seed=0, **options):
    torch.manual_seed(seed)
    options = {"target_modules": ["q_proj", "down_proj"], "r": 4, "init_lora_weights": False} | options
    wrapped = get_peft_model(
        load_model(public, CPU, torch.float32), LoraConfig(task_type="CAUSAL_LM", **options)
    )
    wrapped.eval().save_pretrained(folder)
    return wrapped


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), tiny.model("llama"))


@torch.no_grad()
def test_peoples_own_adapters_predict_as_they_do_under_peft(llama, tmp_path):
    kinds = [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}},
        {"layers_to_transform": [1], "r": 1},
    ]
    paths = [tmp_path / str(at) for at in range(3)]
    models = [own_adapter(path, llama, at, **kinds[at]) for at, path in enumerate(paths)]
    assemble(tmp_path / "bot", llama, paths)
    folder, public = Folder(tmp_path / "bot"), load_model(llama, CPU, torch.float32)
    assert folder.manifest().mechanism == Quorum(2)
    [(logits, _)] = predictions(PrivateEnsemble.load(folder.path).models, [[1, 2, 3, 4]], 8)
    ids = torch.tensor([[1, 2, 3]])
    assert_close(logits, torch.cat([model(input_ids=ids).logits for model in (public, *models)]), 1e-4)
    assert_close(load_model(folder.member(1), CPU, torch.float32)(input_ids=ids).logits[0], logits[2], 1e-4)
    with pytest.raises(InputError, match="sets use_rslora"):
        load_adapter(paths[0])


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
    ],
    ids=str,
)
def test_an_adapter_that_is_not_plain_lora_is_refused(llama, tmp_path, options):
    own_adapter(tmp_path / "plain", llama)
    own_adapter(tmp_path / "odd", llama, 1, **options)
    with pytest.raises(InputError, match="odd is not plain LoRA"):
        assemble(tmp_path / "bot", llama, [tmp_path / "plain", tmp_path / "odd"])
    assert not (tmp_path / "bot").exists()


def test_members_that_would_void_the_promise_or_not_run_together_are_refused(llama, tmp_path):
    other = tiny.save(tmp_path / "other", tiny.model("llama", seed=1))
    own_adapter(first := tmp_path / "first", llama)
    own_adapter(stranger := tmp_path / "stranger", other)
    for second, cause in {
        shutil.copytree(first, tmp_path / "copy"): "are the same model",
        stranger: "which is not the public model",
        other: "give all adapters, or none",
    }.items():
        with pytest.raises(InputError, match=cause):
            assemble(tmp_path / "bot", llama, [first, second])
