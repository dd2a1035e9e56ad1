"""The picture in docs/quorum-evidence.md."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bench.private_evidence.plots import save
from bench.quorum.callers import Outcome, best_guesses
from bench.quorum.chats import Fact
from bench.quorum.rules import FINE_TUNE, QUORUM

# More would crowd the picture. The tables have the rest.
SHOWN = (QUORUM, "Quorum of 5", "members' mean", FINE_TUNE, "cap:10,share=0.2", "DP-SGD")


def plot_support(
    path: Path, facts: Sequence[Fact], right: Mapping[str, np.ndarray], digits: Mapping[str, Outcome]
) -> None:
    """What each way of serving keeps, and what it gives away."""
    figure = Figure(figsize=(9.5, 4), layout="constrained")
    kept, leaked = figure.subplots(1, 2)
    audiences = np.array([fact.audience for fact in facts])
    names = [name for name in SHOWN if name in digits]
    sizes, height = np.unique(audiences), 0.8 / len(names)
    for at, name in enumerate(names):
        shares = [right[name][audiences == size].mean() for size in sizes]
        kept.plot(sizes, shares, marker="o^svDx"[at], color=f"C{at}", label=name)
        guesses = {caller: each for caller, each in best_guesses(digits[name]).items() if "two" not in caller}
        places = np.arange(len(guesses)) + (at + 0.5) * height - 0.4
        leaked.barh(places, [each.mean() for each in guesses.values()], height, color=f"C{at}")
    kept.set(title="Facts answered", xlabel="users who were told the fact", xscale="log", ylim=(-0.03, 1.03))
    kept.set_xticks(sizes, list(map(str, sizes)))
    kept.set_xticks([], minor=True)
    kept.yaxis.set_major_formatter(PercentFormatter(1))
    leaked.axvline(0.1, color="black", linestyle=":", label="chance")
    leaked.set(title="Digits of one user's secret guessed", xlim=(0, 1))
    leaked.set_yticks(range(len(guesses)), list(guesses))
    leaked.invert_yaxis()
    leaked.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    save(figure, path)
