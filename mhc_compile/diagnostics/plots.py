"""The figures. matplotlib is imported only when one is drawn."""

from pathlib import Path
from typing import Any

import numpy

from mhc_compile.runtime import display

_MOST_HEAT_MAPS = 7


def _log_gain_axis(axes: Any) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0.9), max(high, 2))
    if high < 20:
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:.2g}")


def routing(sites: list[dict[str, Any]], path: Path) -> None:
    figure = display.figure(11, 6)
    top, bottom = figure.subfigures(2, height_ratios=[1.7, 1])
    gain, spread = top.subplots(1, 2)
    for key, style in (
        ("forward_gain", ":"),
        ("backward_gain", ":"),
        ("composite_forward_gain", "-"),
        ("composite_backward_gain", "-"),
    ):
        gain.plot(
            [site[key] for site in sites], style, color="C0" if "forward" in key else "C1", label=key.replace("_", " ")
        )
    _log_gain_axis(gain)
    gain.set(xlabel="site", ylabel="Amax gain")
    gain.legend()
    spread.plot([site["spread"] for site in sites], marker=".")
    spread.set(xlabel="site", ylabel="spread between streams", ylim=(0, None))
    shown = numpy.unique(numpy.linspace(0, len(sites) - 1, _MOST_HEAT_MAPS).round().astype(int))
    maps = {f"site {i}": sites[i]["mix"] for i in shown} | {"product": sites[-1]["composite_mix"]}
    limit = max(1.0, numpy.abs([sites[i]["mix"] for i in shown]).max())
    for axes, (title, mix) in zip(bottom.subplots(1, len(maps)), maps.items(), strict=True):
        axes.imshow(mix, cmap="RdBu", vmin=-limit, vmax=limit)
        axes.set(title=title, xticks=[], yticks=[])
        for (i, j), value in numpy.ndenumerate(mix) if len(mix) <= 4 else ():
            axes.text(
                j,
                i,
                f"{value:.2f}",
                ha="center",
                va="center",
                size=7,
                color="white" if abs(value) > limit / 2 else "black",
            )
    bottom.suptitle("Mean mix: row i, column j carries stream j into stream i")
    figure.savefig(path)


def comparison(runs: list[dict[str, Any]], path: Path) -> None:
    """One line for each run, in one colour for each variant."""
    figure = display.figure(11, 7)
    panels = [
        ("step", "validation_loss"),
        ("seconds", "validation_loss"),
        ("step", "gradient_norm"),
        ("step", "composite_gain"),
    ]
    variants = list(dict.fromkeys(run["variant"] for run in runs))
    for axes, (x, y) in zip(figure.subplots(2, 2).flat, panels, strict=True):
        for run in runs:
            points = run["history"][1:]
            axes.plot(
                [p[x] for p in points],
                [p[y] for p in points],
                color=f"C{variants.index(run['variant'])}",
                label=run["variant"],
                alpha=0.8,
            )
        axes.set(xlabel="training time (s)" if x == "seconds" else x, ylabel=y.replace("_", " "))
    _log_gain_axis(axes)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False)
    figure.savefig(path)
