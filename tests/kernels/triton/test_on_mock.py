"""What GPUs would be given. The mock cannot share a process with the interpreter, so these tests get their own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import mhc_compile as mhc
from mhc_compile.cli.tune import workloads_of
from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.steps import DoesNotFit
from mhc_compile.kernels.triton import generate, launch, survey, targets, tuned, tuning
from mhc_compile.kernels.triton.races import racing_rings
from tests.helpers import llama
from tests.kernels import ahead_of_time

pytestmark = pytest.mark.mock
INSIDE = "MHC_ON_MOCK" in os.environ
CPU, BF16 = torch.device("cpu"), torch.bfloat16


def test_in_a_process_without_the_interpreter():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "TestOnMock"]
    root = Path(__file__).parents[3]
    result = subprocess.run(command, cwd=root, env=environment | {"MHC_ON_MOCK": "1"}, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-8000:] + result.stderr[-2000:]


def mock_gpu(name="sm_90", **settings):
    from tests.kernels.mock_gpu import MockGPU

    return MockGPU(name, **settings).install()


def train(tokens=272, **settings):
    survey.run_chain(Spec(group=2), 128, BF16, device="cpu", tokens=tokens, **settings)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.name())
        return func(*args, **kwargs or {})


class TestOnMock:
    __test__ = INSIDE

    @pytest.mark.parametrize(
        ("target", "case"), [("sm_90", "24 layers"), ("sm_100", "24 layers"), ("sm_75", "eager"), ("gfx942", "eager")]
    )
    def test_the_kernels_fit(self, target, case):
        assert ahead_of_time.check(target, [case]) == 0

    @pytest.mark.parametrize("name", ["project", "streams_backward", "parameters_backward"])
    def test_the_race_is_gone_and_the_check_catches_it(self, monkeypatch, name):
        mock_gpu()
        spec = Spec(variant="single-pass" if name == "parameters_backward" else "mhc")
        each = next(x for x in survey.launches(spec, 4096, BF16, tokens=272) if x.kernel.name == name)
        assert not racing_rings(launch.compiled_for(each).asm["ttgir"])
        without_the_wait = re.sub(r".*# waits for the dot.*\n", "", generate.source(each.kernel))
        monkeypatch.setattr(generate, "load", lambda kernel: generate.function_of(name, without_the_wait))
        with pytest.raises(DoesNotFit, match="with a race"):
            launch.compiled_for(each)

    def test_a_second_call_plans_nothing_and_goes_to_the_current_stream(self, monkeypatch):
        gpu = mock_gpu()
        train()
        first = [(x.name, x.grid) for x in gpu.launched]
        monkeypatch.setattr(launch, "program_for", None)
        gpu.stream, gpu.launched = 7, []
        train()
        assert [(x.name, x.grid) for x in gpu.launched] == first and {x.stream for x in gpu.launched} == {7}

    @pytest.mark.parametrize("variant", ["mhc", "hc", "single-pass", "identity", "lite"])
    def test_a_site_never_waits_for_the_gpu(self, variant):
        """Which a CUDA graph cannot capture. On the meta device any such wait, or copy from the host, raises."""
        site = mhc.Connection(128, variant=variant, kernels="triton", device="meta")
        with targets.dry_run(targets.TARGETS["sm_90"]) as launches, Ops() as ops:
            u, skip = site(torch.empty(300, 128, dtype=BF16, device="meta", requires_grad=True))
            skip.write(u).sum().backward()
        assert launches and not {"aten::lift_fresh", "aten::_local_scalar_dense"} & set(ops.seen)

    def test_tensors_on_two_devices_or_of_the_wrong_size_never_reach_a_kernel(self):
        gpu, site = mock_gpu(), mhc.Connection(128, kernels="triton")
        site.phi = nn.Parameter(site.phi[:, :-1])
        with pytest.raises(ValueError, match="phi has the shape"):
            site(torch.empty(3, 128))
        with pytest.raises(RuntimeError, match="one device"):
            mhc.Connection(128, kernels="triton", device="meta")(torch.empty(3, 128))
        assert not gpu.launched

    @pytest.mark.parametrize(
        ("target", "settings", "dtype", "reason"),
        [
            ("sm_75", {}, BF16, "on sm_75 the kernels take"),
            ("sm_86", {"shared_bytes": 64}, torch.float32, "shared memory"),
        ],
    )
    @pytest.mark.filterwarnings("ignore:mHC runs in PyTorch")
    def test_a_card_without_a_form_trains_in_pytorch_and_the_report_says_so(
        self, monkeypatch, target, settings, dtype, reason
    ):
        mock_gpu(target, **settings)
        model, ids = mhc.transform(llama(1).to(dtype)), torch.ones(1, 3).long()
        plainly = mhc.transform(llama(1).to(dtype), kernels="torch")
        plainly.load_state_dict(model.state_dict())
        want = plainly(ids).logits
        monkeypatch.setattr(targets, "is_gpu", lambda device: True)
        monkeypatch.setattr(tuned, "stored", lambda device: {})
        targets.changed()
        got = model(ids).logits
        got.sum().backward()
        assert torch.equal(got, want) and all(p.grad.isfinite().all() for p in model.parameters())
        assert re.search(f"Kernels: PyTorch, because .*{reason}", str(mhc.report(model)))

    def test_under_autocast_the_branch_reaches_the_kernels_in_16_bits(self):
        site, branch = (
            mhc.Connection(128, kernels="triton", device="meta"),
            torch.empty(300, 128, dtype=BF16, device="meta"),
        )
        with targets.dry_run(targets.TARGETS["sm_90"]) as launches:
            survey.run_chain(site.spec, 128, torch.float32, tokens=len(branch), branch_dtype=BF16)
        branches = [x.operands[name] for x in launches for name in ("Y", "Y0", "DY") if name in x.operands]
        assert len(branches) == 5 and {buffer.dtype for buffer in branches} == {BF16}

    def test_tuned_tiles_are_used_and_a_damaged_or_stale_file_is_not(self, monkeypatch, tmp_path):
        monkeypatch.setattr(tuned, "cache_folder", lambda: tmp_path)
        gpu, model = mock_gpu(), mhc.transform(llama(1).bfloat16(), kernels="triton")
        [workload] = workloads_of(model, CPU)
        [call] = [c for c in tuning.calls_of(workload, CPU, 12) if c.name == "branch_gradient"]
        with launch.trying({}) as steps:
            call()
        target = targets.target_for(CPU)
        form, tile = next(c for c in tuning._candidates(steps[0], target) if c[1].columns == 16)

        def grids():
            targets.changed()
            gpu.launched.clear()
            model(torch.ones(2, 5).long()).logits.sum().backward()
            return [x.grid for x in gpu.launched]

        before, path = grids(), tuned.store(CPU, {steps[0].case(target): {form: tile}})
        assert grids() != before
        whole = path.read_text()
        for damaged in (
            whole[:50],
            "",
            "[]",
            "[" * 10**5,
            whole.replace("16, 4, 1", "16, 8, 1"),
            json.dumps({"seal": 1}),
        ):
            assert damaged != whole
            path.write_text(damaged)
            assert grids() == before
        monkeypatch.setattr(tuned, "REVISION", "later")
        tuned.path_for(CPU).write_text(whole)
        assert grids() == before
