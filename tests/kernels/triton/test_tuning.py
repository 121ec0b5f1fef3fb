import math
from itertools import count

import pytest
import torch

from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.triton import engine, launch, targets, tuned, tuning
from tests.helpers import DEVICE

PLACE = torch.empty(0, device=DEVICE).device
WORKLOAD = tuning.Workload(Spec(sinkhorn_iters=1, group=2), 40, "rms", torch.float32, torch.float32, torch.bfloat16)


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(tuned, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(tuning, "REPEATS", 1)
    monkeypatch.setattr(tuning, "DECODING_TOKENS", 1)
    with targets.assume(targets.TARGETS["sm_90"]):
        yield


def first_call(name):
    return next(call for call in tuning.calls_of(WORKLOAD, PLACE, 3) if call.name == name)


def test_every_step_is_checked_even_with_no_time_to_tune():
    findings = list(tuning.tune_all([WORKLOAD], PLACE, 0, 3, lambda done: None))
    assert {f.step for f in findings} == {"read_forward", "read_backward", "write_forward", "branch_gradient"}
    assert not [f for f in findings if f.fault or f.tiles]


@pytest.mark.parametrize("name", ["read_forward", "read_backward", "write_forward"])
def test_each_faster_neighbour_that_passes_the_check_wins(monkeypatch, name):
    times = count(1)
    monkeypatch.setattr(tuning, "seconds_of", lambda call, device: 0.5 ** next(times))
    finding = tuning.tune(first_call(name), PLACE, tuning.time.monotonic() + 600)
    assert finding.tiles and finding.seconds < finding.seconds_before and not finding.fault


@pytest.mark.parametrize(
    ("error", "fault"), [(lambda i: 1.0, "away from"), (lambda i: 1e-2 * i, "run to run"), (lambda i: math.nan, "nan")]
)
@pytest.mark.parametrize("only_neighbours", [False, True])
def test_a_wrong_or_unsteady_kernel_never_wins(monkeypatch, error, fault, only_neighbours):
    call, calls, times, right = first_call("write_forward"), count(), count(1), engine.write_forward
    with launch.trying({}) as steps:
        call()
    own = steps[0].plan(targets.target_for(PLACE), launch.own_tile)[0].launches[0].kernel.tile

    def spoilt(*arguments):
        [x] = right(*arguments)
        if not only_neighbours or targets.trials[-1][0]("write", own, "tokens columns warps") != own:
            x[0, 0] += error(next(calls) % 2 + 1) * (100 if error(1) == 1 else 1)
        return [x]

    monkeypatch.setattr(engine, "write_forward", spoilt)
    monkeypatch.setattr(tuning, "seconds_of", lambda call, device: 0.5 ** next(times))
    finding = tuning.tune(call, PLACE, tuning.time.monotonic() + 600)
    assert not finding.tiles and (not finding.fault if only_neighbours else fault in finding.fault)
