"""Runs the benchmarks: `python -m benchmarks [PART ...]`. Without a GPU, each part runs what a CPU can."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks import chains, loading, shapes, site, timing, whole
from benchmarks.timing import ON_GPU
from mhc_compile.runtime.display import format_table

DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TUNED, UNTUNED = (shapes.TUNED, shapes.UNTUNED) if ON_GPU else (shapes.CPU_TUNED, shapes.CPU_UNTUNED)


def beside_peers(sizes, arguments):
    """Speedups are over the fastest peer, and over TransformerEngine where it ran, in wall time and in kernel time."""
    peers = [name for name in chains.PEERS if name != "tile-kernels" or arguments.tile_kernels]
    rows = []
    for tokens, width in [(8, 32)] if arguments.rehearse else sizes:
        found = site.run(tokens, width, [*chains.OURS, *peers], DTYPE)
        for time in "forward_wall", "forward_kernel", "train_wall", "train_kernel":
            for label, names in ("speedup", peers), ("over_te", ["transformer-engine"]):
                best = min((row[time] for row in found if row["name"] in names and row[time]), default=None)
                for row in found:
                    row[f"{time}_{label}"] = best and best / row[time]
        rows += found
    return rows


def forms(arguments):
    """Other stream counts, dtypes, norms and variants, through the backend."""
    cases, size = shapes.FORMS + shapes.GPU_FORMS * ON_GPU, (8, 32) if arguments.rehearse else TUNED[0]
    return [row for case in cases for row in site.run(*size, ["backend"], **{"dtype": DTYPE} | case)]


def host(arguments):
    """The mock needs a process of its own."""
    return json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.host"]))


PARTS = {
    "site": lambda arguments: beside_peers(TUNED, arguments),
    "untuned": lambda arguments: beside_peers(UNTUNED, arguments),
    "forms": forms,
    "autocast": lambda arguments: whole.autocast(*((8, 32) if arguments.rehearse else TUNED[0])),
    "step": lambda arguments: whole.step(small=arguments.rehearse),
    "host": host,
    "decode": lambda _: whole.decode(),
    "cold": lambda _: whole.cold_start(),
    "front-end": lambda _: whole.front_end(),
    "loading": lambda arguments: loading.run(small=arguments.rehearse),
}


def show(key, value):
    if not isinstance(value, float):
        return "" if value is None else str(value).removeprefix("torch.")
    return f"{1e6 * value:.0f} us" if key.endswith(("_wall", "_kernel", "site_seconds")) else f"{value:.3g}"


def plot(rows, path):
    sizes = list(dict.fromkeys((row["tokens"], row["width"]) for row in rows))
    figure = Figure((7, 0.6 + 1.7 * len(sizes)), dpi=110, layout="constrained")
    for axes, shape in zip(figure.subplots(len(sizes), squeeze=False).flat, sizes, strict=True):
        times = {
            r["name"]: 1e6 * (r["train_kernel"] or r["train_wall"]) for r in rows if (r["tokens"], r["width"]) == shape
        }
        bars = axes.barh(
            list(times), list(times.values()), color=["C0" if name in chains.OURS else "0.7" for name in times]
        )
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.set(title="T = {}, C = {}".format(*shape), xmargin=0.15)
        axes.invert_yaxis()
    figure.supxlabel(f"A site, forward + backward (us). {timing.machine()}", size=9)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)}")
    parser.add_argument("--tile-kernels", action="store_true", help="add TileKernels, which compiles for minutes")
    parser.add_argument(
        "--output", type=Path, default=Path("build/benchmarks"), help="folder for the JSON and the plot"
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, whose figures mean nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"no part {unknown.pop()}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    results = {"machine": timing.machine()}
    print(results["machine"])
    for part in arguments.parts or PARTS:
        rows = results[part] = PARTS[part](arguments)
        keys = list({key: None for row in rows for key, value in row.items() if value is not None and key != "kernels"})
        table = format_table(keys, [[show(key, row.get(key)) for key in keys] for row in rows])
        print(f"\n{part}\n{table if rows else 'skipped, it needs a GPU'}", flush=True)
        (arguments.output / "results.json").write_text(json.dumps(results, indent=2))
    if rows := results.get("site", []) + results.get("untuned", []):
        plot(rows, arguments.output / "site.png")


if __name__ == "__main__":
    main()
