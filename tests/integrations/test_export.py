"""An exported model needs nothing of this package."""

import subprocess
import sys

import onnxruntime
import pytest
import torch

from tests.helpers import FAMILIES, converted

DYNAMIC = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}


class Logits(torch.nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        self.model, self.name = converted(name, collapse="learned", sinkhorn_iters=3, **options), name

    def forward(self, ids):
        more = {"decoder_input_ids": ids} if self.name == "t5" else {}
        return self.model(ids, **more, **({} if self.name == "bert" else {"use_cache": False})).logits


def exported(model, strict=False):
    return torch.export.export(model.eval(), (torch.randint(90, (2, 6)),), dynamic_shapes=(DYNAMIC,), strict=strict)


@pytest.mark.parametrize(
    ("variant", "strict"), [("mhc", False), pytest.param("hc", True, marks=pytest.mark.slow), ("single-pass", False)]
)
def test_decompositions_leave_none_of_our_ops(variant, strict):
    model, ids = Logits("llama", variant=variant), torch.randint(90, (3, 11))
    program = exported(model, strict).run_decompositions()
    assert "mhc" not in {getattr(node.target, "namespace", None) for node in program.graph.nodes}
    torch.testing.assert_close(program.module()(ids), model(ids))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "variant"), [*((name, "mhc") for name in FAMILIES), ("llama", "single-pass")])
def test_onnx_at_other_sizes(tmp_path, name, variant):
    model = Logits(name, variant=variant, mix_top_k=None if variant == "mhc" else 2).eval()
    for module in model.modules() if name == "t5" else ():  # with sdpa, torch cannot export the plain T5 either
        getattr(module, "config", module)._attn_implementation = "eager"
    torch.onnx.export(model, (torch.randint(90, (2, 6)),), tmp_path / "model.onnx", dynamic_shapes=(DYNAMIC,))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for ids in torch.randint(90, (3, 11)), torch.randint(90, (1, 1)):
        got = torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0])
        torch.testing.assert_close(got, model(ids), atol=1e-4, rtol=1e-4)


WITHOUT_US = """
import sys, torch, torch._inductor
sys.modules["mhc_compile"] = None
ids, want = torch.load(sys.argv[2])
torch.testing.assert_close(torch._inductor.aoti_load_package(sys.argv[1])(ids), want, atol=1e-4, rtol=1e-4)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_an_aotinductor_package_runs_without_this_one(tmp_path, name):
    model, ids = Logits(name, layers=[0], streams=2), torch.randint(90, (3, 11))
    program = exported(model).run_decompositions()
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    torch.save((ids, model(ids)), tmp_path / "case.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_US, package, tmp_path / "case.pt"], check=True)
