"""`purify private train`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from purify_lm.cli import options
from purify_lm.cli.terminal import logged_progress, note, write
from purify_lm.errors import InputError
from purify_lm.private.data import read_data, read_shared
from purify_lm.private.mechanisms import MECHANISMS, PARTS, Mechanism
from purify_lm.private.partition import Record
from purify_lm.private.ranges import checked
from purify_lm.text.conversations import Messages

if TYPE_CHECKING:
    from purify_lm.private.building import OnProgress
    from purify_lm.private.reporting import Report


def _privacy(help: str) -> object:
    return Option(help=help, rich_help_panel="Privacy")


def _training(help: str, *names: str) -> object:
    return Option(*names, help=help, rich_help_panel="Training")


UserField = Annotated[
    str, Option(help="The field that names a record's user, such as metadata.customer_id.", metavar="NAME")
]
Shared = Annotated[
    Path | None,
    Option(help="Documents that belong to nobody. Every member learns them, unprotected.", metavar="FILE"),
]


def train(
    public: Annotated[
        str, Option(help="The model to fine-tune. It must have seen none of the data.", metavar="NAME")
    ],
    out: Annotated[Path, Option(help="A new folder, or one to resume.", metavar="DIR")],
    data: Annotated[
        Path | None, Option(help="Conversations or texts. Each record must name its user.", metavar="FILE")
    ] = None,
    user_field: UserField = "user",
    shared: Shared = None,
    parts: Annotated[
        int | None, Option(help=f"How many groups to split the users into. Default: {PARTS}.", metavar="K")
    ] = None,
    member: Annotated[
        list[str] | None,
        Option(help="In place of --data: an adapter or a model that you trained. Repeat it.", metavar="NAME"),
    ] = None,
    mechanism: Annotated[
        Literal["quorum", "submix", "dp"] | None,
        _privacy("Only dp is differential privacy. Default: quorum, or submix with --epsilon."),
    ] = None,
    quorum: Annotated[
        int | None, _privacy("quorum: how many members must agree. Default: a majority.")
    ] = None,
    epsilon: Annotated[
        float | None, _privacy("submix, dp: the budget, for all callers and all time.")
    ] = None,
    temperature: Annotated[
        float | None, _privacy("submix, dp: the temperature, which is fixed for good. Default: 1.")
    ] = None,
    beta: Annotated[
        float | None, _privacy("submix: how far a part's halves may differ. Default: 0.1.")
    ] = None,
    order: Annotated[float | None, _privacy("submix: the Rényi order, or inf. Default: 2.")] = None,
    rule: Annotated[
        Literal["per_part", "shared"] | None,
        _privacy("submix: shared is the paper's rule. Default: per_part."),
    ] = None,
    max_gate: Annotated[float | None, _privacy("submix: a part's greatest weight. Default: 0.95.")] = None,
    delta: Annotated[
        float | None, _privacy("dp: the guarantee's delta. Keep it well below 1 / users.")
    ] = None,
    tokens: Annotated[int | None, _privacy("dp: how many tokens will ever be released.")] = None,
    epochs: Annotated[
        int | None, _training("Passes over the data. Default: 1 to 5, more if the records repeat each other.")
    ] = None,
    max_steps: Annotated[int | None, _training("The most steps for each adapter.")] = None,
    learning_rate: Annotated[float | None, _training("Default: 0.003, and less for more steps.")] = None,
    rank: Annotated[int | None, _training("LoRA's rank. Default: 16.")] = None,
    layers: Annotated[int | None, _training("How many top layers are adapted. Default: all.")] = None,
    batch_size: Annotated[
        int | None, _training("Rows in a step, each packed with records. Default: more for more data.")
    ] = None,
    sequence_length: Annotated[int | None, _training("The most tokens in a row. Default: 1024.")] = None,
    bfloat16: Annotated[
        bool | None, _training("Train in bfloat16, which is faster on hardware that has it.", "--bfloat16")
    ] = None,
    device: options.Device = None,
) -> None:
    """Fine-tune on many users' data, and hide what only one user was told. Run it again to resume."""
    schedule = _given(epochs=epochs, max_steps=max_steps, learning_rate=learning_rate, rank=rank)
    schedule |= _given(
        layers=layers, batch_size=batch_size, sequence_length=sequence_length, bfloat16=bfloat16
    )
    if member:
        _refuse(_given(data=data, parts=parts, shared=shared, **schedule), "--member")
    elif data is None:
        raise InputError("give --data FILE, or members that you trained with --member")
    settings = _given(quorum=quorum, epsilon=epsilon, temperature=temperature, delta=delta, tokens=tokens)
    settings |= _given(beta=beta, order=order, rule=rule, max_gate=max_gate)
    chosen = _mechanism(mechanism or ("quorum" if epsilon is None else "submix"), settings)
    parts = int(checked("parts", PARTS if parts is None else parts, chosen.allowed_parts))
    if chosen.name == "quorum" and len(member or range(parts)) < PARTS:
        note(f"warning: fewer than {PARTS} members often agree by coincidence, which leaks parts of secrets")
    records, common = (
        read_users(data, user_field) if data else [],
        read_common(shared, user_field) if shared else [],
    )

    from purify_lm import private
    from purify_lm.private.building import begun_with

    options.hide_bars_from_files()
    if member:
        private.assemble(out, public, member, mechanism=chosen)
        note(f"{out} is finished")
        return
    with reporting(chosen.members_per_part * parts) as on_progress:
        finished = private.train(
            out,
            public,
            records,
            parts=parts,
            mechanism=chosen,
            shared=common,
            training=replace(begun_with(out), **schedule),
            user_field=user_field,
            device=device,
            on_progress=on_progress,
        )
    if not finished:
        note("this rank's share is done; the last rank to finish completes the folder")
        return
    note(f"{out} is finished")
    _show(private.report(out, records, public=public, device=device))


def read_users(path: Path, user_field: str) -> list[Record]:
    data = read_data(path, user_field)
    for line in [*data.summary, f"users: {data.users:,}"]:
        note(line)
    if data.doubtful:
        places = "; ".join(data.doubtful[:10]) + (
            f" and {len(data.doubtful) - 10:,} more" if data.doubtful[10:] else ""
        )
        note(f"warning: check {places}: each may be the rest of the text above it, or hold another's")
    return data.records


def read_common(path: Path, user_field: str) -> list[str | Messages]:
    contents, summary = read_shared(path, user_field)
    for line in summary:
        note(f"shared: {line}")
    return contents


def _show(report: Report) -> None:
    write(f"On {report.tokens:,} tokens, each scored without the members that were trained on its user:")
    write(f"  The loss is {report.loss:.2f} nats a token. The public model's is {report.public_loss:.2f}.")
    write(f"  Enough members agree on the next token {report.agreement:.0%} of the time.")
    if report.loss >= report.public_loss:
        note("warning: the ensemble is no better than the public model: it needs more users")


def _given(**flags: object) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _refuse(flags: dict[str, Any], beside: str) -> None:
    if flags:
        raise InputError(f"--{next(iter(flags)).replace('_', '-')} does not go with {beside}")


def _mechanism(name: str, settings: dict[str, Any]) -> Mechanism:
    kind = MECHANISMS[name]
    own = {field.name: field.default for field in fields(kind)}
    _refuse({flag: value for flag, value in settings.items() if flag not in own}, f"--mechanism {name}")
    if missing := [f"--{flag}" for flag in own if own[flag] is MISSING and flag not in settings]:
        raise InputError(f"--mechanism {name} needs {' and '.join(missing)}")
    return kind(**settings)


@contextmanager
def reporting(members: int) -> Iterator[OnProgress]:
    """A bar while each adapter trains, and a line when it is done and for each warning."""
    advance: Callable[[], None]

    def report(index: int, step: int, steps: int, loss: float) -> None:
        nonlocal advance
        name = f"adapter {index + 1} of {members}"
        if step == 1:
            advance = bar.enter_context(logged_progress(name, steps))
        advance()
        if step == steps:
            bar.close()
            note(f"{name}: {steps} steps, loss {loss:.2f}")

    with ExitStack() as bar, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        yield report
