"""Which users train which member."""

import hmac
import json
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from numbers import Integral
from typing import NamedTuple

from purify_lm.errors import InputError, check_unicode


class Record(NamedTuple):
    user: str
    text: str


@dataclass(frozen=True)
class Roster:
    """Keyed digests, by which an update knows who has changed. It holds no name and no text."""

    key: str
    halves: list[str]
    users: dict[str, str]  # From a user's name to their texts.

    @classmethod
    def of(cls, halves: Sequence[Sequence[Record]], key: bytes) -> "Roster":
        users = {
            _keyed(key, "roster", user).hex()[:32]: data_digest((Record("", each.text) for each in own), key)[
                :32
            ]
            for half in halves
            for user, own in groupby(half, lambda record: record.user)
        }
        return cls(_keyed(key, "key", 0).hex(), [data_digest(half, key) for half in halves], users)

    def changes(self, before: "Roster") -> tuple[int, int, int]:
        """How many users were added, changed and removed."""
        now, then = self.users, before.users
        return (
            len(now.keys() - then),
            sum(then.get(user, own) != own for user, own in now.items()),
            len(then.keys() - now),
        )

    def renamed(self, before: "Roster") -> int:
        gone = {texts for user, texts in before.users.items() if user not in self.users}
        return sum(texts in gone for user, texts in self.users.items() if user not in before.users)


def check_records(records: Iterable[tuple[str | int, str]]) -> list[Record]:
    """The records that have text, with one spelling of each user's name."""
    checked = []
    for number, (user, text) in enumerate(records, 1):
        if not isinstance(user, (str, Integral)) or not str(user).strip():
            raise InputError(f"record {number} needs a name or a whole number as its user, not {user!r}")
        if not isinstance(text, str):
            raise TypeError(f"record {number} needs a string as its text, not {type(text).__name__}")
        check_unicode(f"the text of record {number}", text)
        if text.strip():
            checked.append(Record(one_spelling(str(user)), text))
    if not checked:
        raise InputError("there is no text to train on")
    return checked


def half_of(user: str, key: bytes, halves: int) -> int:
    """A user's half depends on the key and on that user's name, and on no other user."""
    return int.from_bytes(_keyed(key, "user", user), "big") % halves


def partition(records: Iterable[Record], key: bytes, halves: int) -> list[list[Record]]:
    """The records of each half, in an order that owes nothing to the file's. Part i is halves 2i and 2i+1."""
    shares: list[list[Record]] = [[] for _ in range(halves)]
    for record in sorted(records):
        shares[half_of(record.user, key, halves)].append(record)
    return shares


def seed_of(half: int, key: bytes) -> int:
    """The secret seed of one half's own random stream."""
    return int.from_bytes(_keyed(key, "seed", half), "big")


def data_digest(records: Iterable[Record], key: bytes) -> str:
    """Recognises the same records again. It is keyed, so it cannot confirm a guess at them."""
    digest = hmac.new(key, b"data", "sha256")
    for record in sorted(records):
        digest.update(json.dumps(record).encode())
    return digest.hexdigest()


def one_spelling(name: str) -> str:
    """Taking one person for two would void that person's privacy. Taking two for one is harmless."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _keyed(key: bytes, purpose: str, subject: str | int) -> bytes:
    return hmac.digest(key, json.dumps([purpose, subject]).encode(), "sha256")
