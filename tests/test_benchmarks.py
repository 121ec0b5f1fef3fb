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


def test_the_gpu_command_rehearses_on_the_mock_and_gathers_its_parts_in_one_file(tmp_path):
    for part in "model-tests", "compile":
        command = [sys.executable, "-m", "benchmarks.gpu", "--mock", part, "--output", tmp_path / "gpu.json"]
        subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert "test_reduce_overhead" in results["model-tests"]["output"] and "built 1" in results["compile"]["output"]
