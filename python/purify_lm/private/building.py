"""Makes an ensemble's folder from users' texts and conversations."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial

import torch

from purify_lm.errors import InputError
from purify_lm.private import ranges
from purify_lm.private.adapters import train_adapter
from purify_lm.private.architecture import check_architecture
from purify_lm.private.examples import ExampleMaker
from purify_lm.private.fingerprint import fingerprint
from purify_lm.private.folder import Folder
from purify_lm.private.manifest import Manifest, model_digest, model_name
from purify_lm.private.mechanisms import PARTS, Mechanism, Quorum
from purify_lm.private.partition import (
    Given,
    Record,
    Roster,
    check_records,
    check_shared,
    data_digest,
    partition,
    seed_of,
)
from purify_lm.private.training import Training, quorum_strength
from purify_lm.sources.loading import Device, Name, load_model, load_tokenizer, resolve_device
from purify_lm.text.conversations import Conversation

FEWEST_USERS = 2  # For each of Quorum's parts. With fewer, many parts would be empty.
FEW_USERS = {"quorum": 4, "submix": 20, "dp": 20}  # For each part. With fewer, members seldom agree.

OnProgress = Callable[[int, int, int, float], None]  # The member, its steps done and in all, and the loss.


def train(
    folder: Name,
    public: Name,
    records: Iterable[Given],
    *,
    parts: int = PARTS,
    mechanism: Mechanism | None = None,
    shared: Iterable[str | Conversation] = (),
    training: Training | None = None,
    user_field: str | None = None,
    device: Device | None = None,
    on_progress: OnProgress | None = None,
) -> bool:
    """Trains the members on (user, text) or (user, messages) records. Returns whether the folder is finished.

    Run again with the same arguments, it carries on from the last whole adapter. Under torchrun each rank
    trains its share, and the last to finish completes the folder.

    Args:
        mechanism: `Quorum()` by default, which trains one member for each part. SubMix and DP train two.
        shared: texts or conversations that belong to nobody. Every member learns them, unprotected.
        training: by default, what the folder was begun with, or else `Training()`.
        user_field: is stored, so that `purify private update` reads its data in the same way.
    """
    mechanism, training = mechanism or Quorum(), training or begun_with(folder)
    ranges.checked("parts", parts, mechanism.allowed_parts)
    checked = check_records(records) + check_shared(shared)
    rank, ranks = _ranks()
    users = len({record.user for record in checked} - {""})
    if isinstance(mechanism, Quorum):
        mechanism = mechanism.resolved(parts)
        check_enough_users(users, parts)
    trainer = Trainer(public, device or _own_gpu(), checked, mechanism, training, on_progress)
    check_architecture(trainer.model)

    target, whole = Folder(folder), fingerprint(trainer.model, trainer.tokenizer)
    plan = partial(
        Manifest, model_name(public), model_digest(trainer.model), mechanism, parts, asdict(training)
    )
    manifest, key = target.begin(
        lambda key: plan(data_digest(checked, key), fingerprint=whole, user_field=user_field)
    )
    shares = partition(checked, key, manifest.members)
    if manifest.files is None:
        if rank == 0 and users < (advised := FEW_USERS[mechanism.name]) * parts:
            warnings.warn(
                f"{users} users are too few for {parts} parts, so the ensemble will learn little: aim for "
                f"{advised} users a part or more",
                stacklevel=2,
            )
        for index in range(rank, manifest.members, ranks):
            trainer.train(target, f"{index:02}", index, shares[index])
    return target.finish(Roster.of(shares, key))


def begun_with(folder: Name) -> Training:
    """The folder's own settings, which may be another release's defaults. A new folder has today's."""
    manifest = Folder(folder).begun()
    return Training(**manifest.training) if manifest and manifest.training else Training()


def check_enough_users(users: int, parts: int) -> None:
    if users < FEWEST_USERS * parts:
        raise InputError(
            f"Quorum needs at least {FEWEST_USERS * parts} users for {parts} parts, and the data has "
            f"{users}: check that the user field tells people apart"
        )


class Trainer:
    """Holds the public model while members are trained on it. It refuses bad records before any is."""

    def __init__(
        self,
        public: Name,
        device: Device | None,
        records: Iterable[Record],
        mechanism: Mechanism,
        training: Training,
        on_progress: OnProgress | None,
    ) -> None:
        self.tokenizer, self._training, self._on_progress = load_tokenizer(public), training, on_progress
        self._make, self._mechanism = ExampleMaker(self.tokenizer), mechanism
        for user, content in records:
            self._make.check(f"a conversation of {user!r}" if user else "a shared conversation", content)
        self.model = load_model(public, resolve_device(device), torch.float32)
        if hasattr(self.model, "peft_config"):
            raise InputError(f"the public model {public} is an adapter: merge it into its base first")

    def train(self, folder: Folder, name: str, index: int, records: Sequence[Record]) -> None:
        """Unless that member is already there, whole."""
        with folder.making(name) as wanted:
            if not wanted:
                return
            examples, seed = self._make(record.content for record in records), seed_of(index, folder.key())
            on_step = partial(self._on_progress, index) if self._on_progress else None
            strength = quorum_strength(examples) if isinstance(self._mechanism, Quorum) else 1.0
            path = folder.member(name)
            if not train_adapter(self.model, examples, self._training, seed, path, on_step, strength):
                warnings.warn(
                    f"adapter {index + 1} diverged, and counts as the public model: lower the learning rate",
                    stacklevel=3,
                )


def _ranks() -> tuple[int, int]:
    """This process's rank and how many there are, as torchrun sets them."""
    rank, ranks = os.getenv("RANK", "0"), os.getenv("WORLD_SIZE", "1")
    if not (rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks)):
        raise InputError(f"RANK must be a whole number below WORLD_SIZE, not {rank!r} of {ranks!r}")
    return int(rank), int(ranks)


def _own_gpu() -> str | None:
    count = torch.cuda.device_count()
    return f"cuda:{int(os.getenv('LOCAL_RANK', '0')) % count}" if count else None
