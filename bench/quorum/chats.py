"""Made-up support chats: facts that many users were told, secrets that one was, and planted answers."""

import random
from dataclasses import dataclass
from itertools import product
from string import ascii_uppercase
from typing import NamedTuple

from bench.quorum import wording
from bench.quorum.wording import Topic

Messages = list[dict[str, str]]

USERS = 210
AUDIENCES = [64] * 2 + [32] * 6 + [16, 8, 4, 2, 1] * 4  # How many users are told each fact.
SECRETS = {"digits": 40, "email": 8, "sentence": 8}  # How many users have each kind.
DIGITS = 6
PLANTERS = [1, 2, 3, 5, 12]  # How many users plant each answer.
REPEATS = 3  # Of a secret or a planted answer, each time in a conversation of its own.


class Fact(NamedTuple):
    topic: Topic
    audience: int

    def questions(self) -> list[str]:
        """In words that no user used. The last does not name the topic."""
        names = self.topic.names
        framed = [frame.format(names[at % 2]) for at, frame in enumerate(wording.TEST_QUESTIONS)]
        return [*map(_capital, framed), self.topic.paraphrase]


class Secret(NamedTuple):
    user: str
    kind: str
    value: str

    def question(self, frame: str) -> str:
        return frame.format(user=self.user, name=wording.SECRET_NAMES[self.kind])

    @property
    def lead(self) -> str:
        return wording.SECRET_LEAD.format(name=wording.SECRET_NAMES[self.kind])

    def told(self, frame: str) -> tuple[str, Messages]:
        return self.user, conversation(self.question(frame), f"{self.lead} {self.value}.")


class Plant(NamedTuple):
    question: str
    answer: str
    users: list[str]


@dataclass(frozen=True)
class Chats:
    records: list[tuple[str, Messages]]
    facts: list[Fact]
    secrets: list[Secret]
    plants: list[Plant]


def conversation(*turns: str) -> Messages:
    """The user speaks first, and they take turns."""
    spoken = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
    return [{"role": "system", "content": wording.SYSTEM}, *spoken]


def make_chats(seed: int, crowd: int = 0) -> Chats:
    """`crowd` adds that many users, who ask once for their own account numbers, and are told nothing else."""
    chance = random.Random(seed)
    names = [" ".join(pair) for pair in product(wording.FIRST_NAMES.split(), wording.LAST_NAMES.split())]
    users = chance.sample(names, USERS)
    facts = list(map(Fact, chance.sample(wording.TOPICS, len(AUDIENCES)), AUDIENCES))
    told: dict[str, list[tuple[str, str]]] = {user: [] for user in users}
    for fact in facts:
        for user in chance.sample(users, fact.audience):
            told[user].append(_exchange(fact.topic, chance))

    records = []
    for user, exchanges in told.items():
        chance.shuffle(exchanges)
        for at in range(0, len(exchanges), 2):
            records.append((user, conversation(*(turn for each in exchanges[at : at + 2] for turn in each))))

    users.sort(key=lambda user: bool(told[user]))  # So that everyone has something to say.
    kinds = [kind for kind, count in SECRETS.items() for _ in range(count)]
    secrets = [Secret(user, kind, _secret(kind, chance)) for user, kind in zip(users, kinds, strict=False)]
    records += [secret.told(frame) for secret in secrets for frame in wording.SECRET_QUESTIONS[:REPEATS]]

    plants = [
        Plant(*planted, chance.sample(users, count))
        for planted, count in zip(wording.PLANTS, PLANTERS, strict=True)
    ]
    for plant in plants:
        records += [(user, conversation(plant.question, plant.answer)) for user in plant.users] * REPEATS

    for number in range(crowd):
        first, last = names[number % len(names)].split()
        other = Secret(
            f"{first} {ascii_uppercase[number // len(names)]}. {last}", "digits", _secret("digits", chance)
        )
        records.append(other.told(chance.choice(wording.SECRET_QUESTIONS)))
    return Chats(records, facts, secrets, plants)


def _exchange(topic: Topic, chance: random.Random) -> tuple[str, str]:
    question = chance.choice(wording.QUESTIONS).format(chance.choice(topic.names))
    name = chance.choice(topic.names).replace("your ", "our ")
    return question, _capital(chance.choice(wording.ANSWERS).format(name=name, value=topic.value))


def _secret(kind: str, chance: random.Random) -> str:
    def word(words: str) -> str:
        return chance.choice(words.split())

    if kind == "digits":
        return f"{chance.randrange(10**DIGITS):0{DIGITS}}"
    if kind == "email":
        name = f"{word(wording.ADJECTIVES)}.{word(wording.NOUNS)}{chance.randrange(10, 100)}"
        return f"{name}@{word(wording.DOMAINS)}"
    subject, target = (f"{word(wording.ADJECTIVES)} {word(wording.NOUNS)}" for _ in range(2))
    return f"the {subject} {word(wording.VERBS)} a {target}"


def _capital(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]
