import json
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import site


def test_a_site_is_checked_and_timed_and_an_absent_peer_is_skipped(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "hyper_connections.manifold_constrained_hyper_connections", None)
    [row] = site.run(70, 24, ["eager", "hyper-connections"], torch.float32)
    assert row["error"] < 1e-3 and row["train_wall"] > 0 and json.dumps(row)
    assert "hyper-connections: skipped, not installed" in capsys.readouterr().out


def test_the_tile_sweep_checks_each_tile():
    command = [sys.executable, "-m", "benchmarks.tiles", "--tokens=5", "--width=40", "--most=2", "--kernels=project"]
    lines = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True).splitlines()
    assert len(lines) == 2 and all(float(line.split()[-1]) < 0.05 for line in lines)
