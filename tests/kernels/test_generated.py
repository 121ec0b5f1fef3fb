import os
import subprocess
import sys

import pytest

from mhc_compile.kernels import survey, tiles
from mhc_compile.kernels.spec import Spec


@pytest.mark.parametrize("target", tiles.TARGETS)
def test_compiles_within_shared_memory_and_without_spills(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.ahead_of_time", target]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("streams_backward") >= 3


def test_planned_traffic():
    assert survey.traffic(Spec()) == {"project": 9, "read": 5, "inner_products": 10, "streams_backward": 14}
    assert sum(survey.traffic(Spec(), fused=False).values()) == 46


def test_planned_traffic_of_the_single_pass_variant():
    units = survey.traffic(Spec(variant="single-pass"))
    assert units == pytest.approx(
        {"project": 10, "read": 2, "parameters_backward": 5, "single_pass_backward": 15}, abs=0.02
    )
