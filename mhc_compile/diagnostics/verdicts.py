"""What the runs of a comparison say: each variant at its best rate, against the plain model, paired by seed."""

import math
from statistics import mean, stdev
from typing import Any

import numpy

PLAIN = "residual"
ENOUGH_TOKENS = 10
"""For each parameter of a model that is trained from scratch."""
_USED_SPREAD = 0.01
_T_95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 9: 2.26, 15: 2.13, 30: 2.04}
"""Student's two-sided quantiles, by degrees of freedom."""

Run = dict[str, Any]


def _final(run: Run) -> float:
    loss = run["history"][-1]["validation_loss"]
    return loss if math.isfinite(loss) else math.inf


def best_runs(runs: list[Run]) -> dict[str, list[Run]]:
    """For each variant, the runs of its best rate."""
    groups: dict[str, dict[float, list[Run]]] = {}
    for run in runs:
        groups.setdefault(run["variant"], {}).setdefault(run["lr"], []).append(run)
    return {
        variant: min(by_rate.values(), key=lambda group: mean(map(_final, group)))
        for variant, by_rate in groups.items()
    }


def _loss_after(run: Run, seconds: float) -> float:
    times, losses = ([point[key] for point in run["history"]] for key in ("seconds", "validation_loss"))
    return float(numpy.interp(seconds, times, losses))


def summaries(runs: list[Run]) -> list[dict[str, Any]]:
    best, rows = best_runs(runs), []
    plain = {run["seed"]: run for run in best.get(PLAIN, ())}
    for variant, own in best.items():
        pairs = [(run, plain[run["seed"]]) for run in own if run["seed"] in plain and variant != PLAIN]
        differences = [_final(run) - _final(other) for run, other in pairs]
        can_tell = len(pairs) > 1 and all(map(math.isfinite, differences))
        quantile = _T_95[max(df for df in _T_95 if df < len(pairs))] if can_tell else math.nan
        rates = sorted({run["lr"] for run in runs if run["variant"] == variant})
        points = [point for run in own for point in run["history"]]
        rows.append(
            {
                "variant": variant,
                "lr": own[0]["lr"],
                "lr_is_at_an_end": len(rates) > 1 and own[0]["lr"] in (rates[0], rates[-1]),
                "starting_loss": mean(run["history"][0]["validation_loss"] for run in own),
                "loss": mean(map(_final, own)),
                "difference": sum(differences) / len(pairs) if pairs else None,
                "uncertainty": quantile * stdev(differences) / len(pairs) ** 0.5 if can_tell else None,
                "loss_at_equal_time": mean(_loss_after(a, b["history"][-1]["seconds"]) for a, b in pairs)
                if pairs
                else None,
                "seconds": mean(run["history"][-1]["seconds"] for run in own),
                "spread": mean(run["history"][-1]["spread"] for run in own),
                "composite_gain": max(point["composite_gain"] for point in points),
                "tokens_per_parameter": own[0]["tokens"] / own[0]["parameters"],
            }
        )
    return rows


def verdict(row: dict[str, Any], plain: dict[str, Any], is_pretrained: bool) -> str:
    """One sentence."""
    name, difference, uncertainty = row["variant"], row["difference"], row["uncertainty"]
    if not plain["loss"] < plain["starting_loss"]:
        return f"{name}: no verdict, because training did not lower the plain model's loss; try other rates."
    if not math.isfinite(row["loss"]):
        return f"{name}: a loss, because it diverged."
    if not is_pretrained and row["tokens_per_parameter"] < ENOUGH_TOKENS:
        return (
            f"{name}: the run is too short to tell, at {row['tokens_per_parameter']:.2g} tokens a parameter; "
            f"it needs {ENOUGH_TOKENS}."
        )
    is_clear = uncertainty is not None and abs(difference) > uncertainty
    if is_pretrained and row["spread"] < _USED_SPREAD and not is_clear:
        return f"{name}: the run is too short to tell, since the streams have hardly separated."
    if uncertainty is None:
        return f"{name}: one seed cannot tell a gain from noise."
    outcome = "noise" if not is_clear else "a gain" if difference < 0 else "a loss"
    untuned = [each["variant"] for each in (plain, row) if each["lr_is_at_an_end"]]
    caveat = f"; but the best rate of {' and '.join(untuned)} is at an end of those tried" if untuned else ""
    return f"{name}: {outcome}, at {difference:+.3f} ± {uncertainty:.3f} nats against the plain model{caveat}."
