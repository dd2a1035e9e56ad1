"""Brings an ensemble up to date with its data, by training again only the members whose users have changed.

New members are written beside the old ones. One transaction in the ledger then makes them the edition that
may answer, on every host at once, and only after that are the old ones deleted.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from purify_lm.errors import InputError
from purify_lm.ledger import LedgerError, LedgerState
from purify_lm.private.building import OnProgress, Trainer, begun_with
from purify_lm.private.editions import Edition
from purify_lm.private.fingerprint import check_public
from purify_lm.private.folder import Folder
from purify_lm.private.manifest import Manifest
from purify_lm.private.partition import (
    SHARED,
    Given,
    Record,
    Roster,
    check_records,
    check_shared,
    data_digest,
    partition,
)
from purify_lm.sources.loading import Device, Name
from purify_lm.text.conversations import Conversation


@dataclass(frozen=True)
class Update:
    """Counts of users, which are None if the folder had no record of them, and the members trained again."""

    added: int | None
    changed: int | None
    removed: int | None
    members: list[int]


def update(
    folder: Name,
    records: Iterable[Given],
    *,
    shared: Iterable[str | Conversation] | None = None,
    public: Name | None = None,
    device: Device | None = None,
    retrain_all: bool = False,
    on_progress: OnProgress | None = None,
) -> Update:
    """Takes the whole current data. Spending is kept. After a kill, call it again.

    Args:
        shared: the current shared records, which are needed if the folder has any. `[]` removes them.
        retrain_all: trains every member, for a folder that does not know who its users were.
    """
    checked = check_records(records) + check_shared(() if shared is None else shared)
    target = Folder(folder)
    manifest, ledger = target.open()
    if manifest.training is None:
        raise InputError(
            f"{folder} holds members that were trained elsewhere, so it cannot train them again. Assemble "
            "a new ensemble, with any budget less what this one has spent, and delete this one"
        )
    with target.lock("update"):
        state, key = ledger.state(), target.key()
        target.check_key()
        try:
            old = target.edition(manifest, state.edition)
        except InputError:
            if not retrain_all:
                raise
            old = Edition(target.edition(manifest, None).members, {}, None)
        if shared is None and old.roster and SHARED in old.roster.users:
            raise InputError(f"{folder} was trained on shared records too: give them again, with --shared")
        shares = partition(checked, key, manifest.members)
        roster = Roster.of(shares, key)
        before = _roster_before(manifest, old, roster, checked, key, retrain_all)
        damaged = {name.split("/")[1] for name, _ in target.digests(old.members).items() ^ old.files.items()}
        stale = [
            at
            for at, name in enumerate(old.members)
            if retrain_all or not before or before.halves[at] != roster.halves[at] or name in damaged
        ]
        names = list(old.members)
        if stale:
            name, training = public or manifest.public, begun_with(folder)
            trainer = Trainer(name, device, checked, manifest.mechanism, training, on_progress)
            check_public(manifest, trainer.model, trainer.tokenizer)
        for at in stale:
            names[at] = f"{at:02}-{len(state.history)}-{roster.halves[at][:8]}"
            trainer.train(target, names[at], at, shares[at])
        kept = {path: digest for path, digest in old.files.items() if path.split("/")[1] in names}
        new = Edition(names, kept | target.digests([names[at] for at in stale]), roster)
        added, changed, removed = roster.changes(before) if before else (None, None, None)

        def swap(now: LedgerState) -> LedgerState:
            if now.edition != state.edition:
                raise LedgerError(
                    "another host has just updated the ensemble: copy its folder, and update that"
                )
            return now.noting(f"updated: {len(stale)} members trained again", edition=digest)

        digest = state.edition if new == old else new.write(target.editions)
        if new != old:
            ledger.amend(swap)
        target.sweep(new, digest)
    return Update(added, changed, removed, stale)


def _roster_before(
    manifest: Manifest, old: Edition, roster: Roster, records: list[Record], key: bytes, retrain_all: bool
) -> Roster | None:
    before = old.roster or (roster if data_digest(records, key) == manifest.data_digest else None)
    if before is None and not retrain_all:
        raise InputError(
            "this folder was made by a release that kept no record of its users. Update it once with the "
            "data that it was trained on, which trains nothing. If that is gone, add --retrain-all"
        )
    if before and (renamed := roster.renamed(before)):
        raise InputError(
            f"{renamed:,} new users have the very text of users who are gone. Under a new name a person goes "
            "to another member, which voids their promise: keep their old names. If they are other people, "
            "remove the old ones in one update and add the new ones in the next"
        )
    return before
