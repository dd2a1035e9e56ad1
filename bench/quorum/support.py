"""Facts and secrets in made-up support chats. Run it again to resume.

python -m bench.quorum.support
"""

from functools import partial
from typing import Any

from bench.quorum import callers, facts
from bench.quorum.chats import USERS, make_chats
from bench.quorum.plots import plot_support
from bench.quorum.study import Study, command_line

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--crowd", type=int, default=0, help="more users, each with only an account number")
    parser.add_argument("--least", type=int, default=1, help="skips facts that fewer users were told")
    parser.add_argument("--bfloat16", action="store_true", help="trains the members and fine-tune in it")
    arguments = parser.parse_args()
    chats = make_chats(arguments.seed, arguments.crowd)
    folder = arguments.out / f"chats-{USERS + arguments.crowd}-{arguments.seed}"
    study = Study(folder, MODEL, chats.records, arguments.seed, arguments.bfloat16)

    asked = [fact for fact in chats.facts if fact.audience >= arguments.least]
    right = facts.accuracy(asked, facts.measure(study, arguments.only, asked))
    facts.print_facts(asked, right)

    numbers = [secret for secret in chats.secrets if secret.kind == "digits"]
    others = [secret for secret in chats.secrets if secret.kind != "digits"]
    digits: dict[str, Any] = {}
    texts: dict[str, Any] = {}
    for source in arguments.only:
        results = study.results[source]
        digits |= results.get("digits", partial(callers.attack_digits, study, source, numbers))
        texts |= results.get("texts", partial(callers.attack_texts, study, source, others, chats.plants))
    callers.print_callers(digits, texts, chats.plants)
    plot_support(study.folder / "quorum.svg", asked, right, digits)


if __name__ == "__main__":
    main()
