"""The figure of a predicted step."""

from collections.abc import Sequence
from pathlib import Path

import numpy

from mhc_compile.runtime import display
from mhc_compile.scheduler.simulation import Event


def draw(events: Sequence[Event], title: str, path: Path) -> None:
    ranks = 1 + max(event.rank for event in events)
    figure = display.figure(12, 1.6 + 0.4 * ranks)
    axes = figure.subplots()
    first_stage = {rank: min(event.stage for event in events if event.rank == rank) for rank in range(ranks)}
    kinds = {"F": "forward", "B": "backward", "I": "backward, inputs", "W": "backward, weights"}
    for number, (kind, label) in enumerate(kinds.items()):
        for is_first in True, False:
            if chosen := [e for e in events if e.kind == kind and (e.stage == first_stage[e.rank]) == is_first]:
                rows, starts, ends = numpy.array([(e.rank, 1e3 * e.start, 1e3 * e.end) for e in chosen]).T
                name = label if is_first else f"{label} (second stage)"
                axes.barh(
                    rows,
                    ends - starts,
                    left=starts,
                    color=f"C{number}",
                    alpha=1 if is_first else 0.5,
                    edgecolor="white",
                    linewidth=0.5,
                    label=name,
                )
    axes.set(title=title, xlabel="predicted time (ms)", ylabel="rank", yticks=range(ranks))
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)
