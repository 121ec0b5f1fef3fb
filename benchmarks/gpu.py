"""Everything that needs a GPU, for a bare machine: `python -m benchmarks.gpu [PART ...]`, from a clone.

It needs neither a network nor an installed package. Each part runs in a process of its own and is stopped after nine
minutes. The results of all parts, of this run and of earlier ones, gather in one JSON file.
`--mock` rehearses on a mock H100, which computes and times nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from mhc_compile.cli.output import staged

ROOT = Path(__file__).parent.parent
LIMIT_SECONDS = 540
CORES = len(os.sched_getaffinity(0))


def _pytest(mock, *arguments):
    return ["-m", "pytest", "-q", *(["--collect-only"] if mock else ["-n", str(min(CORES, 12))]), *arguments]


def commands(mock, scratch):
    """Each part's arguments to Python. Those that have figures write them to `scratch/results.json`."""

    def benchmark(*parts):
        return ["-m", "benchmarks", *parts, "--output", scratch, *["--rehearse"] * mock]

    return {
        "kernel-tests": _pytest(mock, "tests/kernels", "-m", "not mock"),
        "model-tests": _pytest(mock, "-m", "gpu or device", "--ignore", "tests/kernels"),
        "compile": ["-m", "benchmarks.precompile", *["--mock"] * mock],
        "tune": ["-m", "benchmarks.tune", scratch, *["--mock"] * mock],
        "site": benchmark("site"),
        "untuned": benchmark("untuned"),
        "forms": benchmark("forms", "autocast"),
        "step": benchmark("step"),
        "small": benchmark("decode", "host", "cold"),
    }


def run(part, mock):
    with tempfile.TemporaryDirectory() as scratch:
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment |= {"XDG_CACHE_HOME": scratch} if mock else {}
        log, figures, start = Path(scratch, "log"), Path(scratch, "results.json"), time.monotonic()
        with log.open("w") as output:
            command = [sys.executable, *commands(mock, scratch)[part]]
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0
            )
            try:
                status = "failed" if process.wait(LIMIT_SECONDS) else "passed"
            except subprocess.TimeoutExpired:
                status = "stopped"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        return {
            "status": status,
            "rehearsal": mock,
            "seconds": time.monotonic() - start,
            "output": log.read_text(errors="replace")[-20_000:],
            "results": json.loads(figures.read_text() or "null") if figures.exists() and not mock else None,
        }


def main():
    known = list(commands(False, ""))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(known)}")
    parser.add_argument("--output", type=Path, default=Path("build/gpu.json"))
    parser.add_argument("--mock", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"no part {unknown.pop()}")
    if not (arguments.mock or torch.cuda.is_available()):
        parser.error("there is no GPU here; --mock rehearses without one")
    results = json.loads(arguments.output.read_text()) if arguments.output.exists() else {}
    for part in arguments.parts or known:
        result = results[part] = run(part, arguments.mock)
        with staged(arguments.output) as draft:
            draft.write_text(json.dumps(results, indent=2))
        print(f"{result['output'][-3000:]}\n== {part} {result['status']} in {result['seconds']:.0f} s", flush=True)
    return any(results[part]["status"] != "passed" for part in arguments.parts or known)


if __name__ == "__main__":
    sys.exit(main())
