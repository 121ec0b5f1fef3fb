import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mhc_compile as mhc
from mhc_compile.passes.capture.recorder import main_output, output_tensors
from mhc_compile.passes.fusion.fuse import fuse
from tests import oracle
from tests.helpers import DEVICE, assert_same, build, converted, gradients, llama, randomise
from tests.passes.small import IDS, Net
from tests.zoo import ZOO, Block, LanguageModel, MoEBlock, tokens


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def fused_like_eager(model, inputs, tolerance=1e-4, **settings):
    """Fuses, runs without Inductor, and compares with eager mode. Returns what was fused in each graph."""
    counts = []

    def backend(graph, example):
        counts.append(fuse(graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, example)

    results = []
    for run in torch.compile(model, backend=backend, **settings), model:
        torch.manual_seed(0)
        outputs = output_tensors(run(**inputs))
        results.append({"output": outputs[0]} | gradients(model, sum(x.sin().sum() for x in outputs)))
    assert_same(*results, tolerance)
    return counts


def test_all_15_inner_boundaries_of_an_8_layer_llama_fuse():
    assert fused_like_eager(randomise(mhc.transform(llama(8))), tokens() | {"use_cache": False}, fullgraph=True) == [
        (15, 16)
    ]


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("gpt2", (3, 4)),
        ("gemma2", (3, 4)),
        ("bert", (0, 0)),
        ("gpt_neox", (1, 2)),
        ("opt", (0, 4)),
        ("toy_deepnorm", (0, 0)),
    ],
)
def test_other_layouts_stay_right(name, counts):
    assert fused_like_eager(converted(name), tokens(), fullgraph=True) == [counts]


@pytest.mark.parametrize("training", [False, True])
def test_swin_fuses_inside_its_stages(training):
    assert fused_like_eager(converted("swin").train(training), ZOO["swin"].inputs()) == [(6, 8)]


class Rescaled(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = 1.5 * block(x) / 2
            if self.clamps:
                x = x.clamp(-1, 1)
        return self.head(x)


@pytest.mark.parametrize("recompute", [False, 4])
def test_a_factor_between_blocks_moves_into_the_write(recompute):
    Rescaled.clamps = False
    assert fused_like_eager(randomise(mhc.transform(Rescaled(), recompute=recompute)), {"ids": IDS}) == [(5, 6)]


def test_the_report_says_what_was_not_fused_and_why():
    Rescaled.clamps, model = True, Rescaled()
    assert "fused" not in str(mhc.report(mhc.transform(model)))
    torch.compile(model, backend=lambda graph, inputs: fuse(graph, inputs) and graph)(IDS)
    text = str(mhc.report(model))
    assert "Of 6 compiled sites, 3 are fused with the last write and 6 with a norm." in text
    assert "at site 0: it is the first site" in text and "at site 2, 4: `clamp` makes the streams" in text


def test_side_consumers_do_not_stop_fusion():
    inputs = tokens() | {"output_hidden_states": True, "use_cache": False}
    assert sum(count.boundaries for count in fused_like_eager(converted("llama"), inputs)) == 3


@pytest.mark.device
def test_the_single_pass_kernels_with_side_consumers():
    model = converted("llama", variant="single-pass", kernels="triton", sinkhorn_iters=2, recompute=3)
    inputs = {"input_ids": tokens()["input_ids"].to(DEVICE), "output_hidden_states": True, "use_cache": False}
    model.to(DEVICE, torch.bfloat16)(**inputs)  # transformers installs its hooks under a lock, which Dynamo refuses
    assert fused_like_eager(model, inputs, 0.1, fullgraph=True) == [(3, 4)]


def test_dynamic_shapes():
    model = converted("llama")
    assert fused_like_eager(model, tokens() | {"use_cache": False}, dynamic=True, fullgraph=True)[-1] == (3, 4)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_blocks(reentrant):
    model = converted("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert sum(count.boundaries for count in fused_like_eager(model, tokens() | {"use_cache": False})) == 2


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.w, self.b, self.formula = nn.Parameter(torch.randn(32)), nn.Parameter(torch.randn(32)), formula

    def forward(self, x):
        return self.formula(x, self.w, self.b)


def centred(x):
    return x - x.mean(-1, keepdim=True)


@pytest.mark.parametrize(
    ("formula", "fuses"),
    [
        (lambda x, w, b: F.rms_norm(x, (32,)), True),
        (lambda x, w, b: F.layer_norm(x, w.shape, w, None, 1e-2), True),
        (lambda x, w, b: x / torch.sqrt((x * x).mean(dim=-1, keepdim=True) + 0.1) * (1 + w) + b, True),
        (lambda x, w, b: w * centred(x) / (x.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt() + b, True),
        (lambda x, w, b: centred(x) * torch.rsqrt(x.var(-1, keepdim=True, correction=0) + 1e-5) * w, True),
        (lambda x, w, b: centred(x) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-5), False),
        (lambda x, w, b: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 1e-5), False),
        (lambda x, w, b: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-5), False),
        (lambda x, w, b: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1), False),
        (lambda x, w, b: F.rms_norm(x, (32,)) + 0.5 * x, False),
    ],
)
def test_norms_are_fused_by_what_they_compute(formula, fuses):
    model = LanguageModel().eval()
    for block in model.blocks:
        block.norm1, block.norm2 = Norm(formula), Norm(formula)
    assert fused_like_eager(randomise(mhc.transform(model)), tokens()) == [(3, 4 * fuses)]


class BreaksInTheBranch(Block):
    def forward(self, x):
        y = self.attn(self.norm1(x))
        torch._dynamo.graph_break()
        x = x + y
        return x + self.mlp(self.norm2(x))


@pytest.mark.parametrize("block", [BreaksInTheBranch, MoEBlock])
def test_graph_breaks_inside_a_site(block):
    model, inputs = randomise(mhc.transform(LanguageModel(block).eval())), tokens()
    compiled = torch.compile(model, backend="mhc")
    assert_same(gradients(model, compiled(**inputs).sin().sum()), gradients(model, model(**inputs).sin().sum()))


def test_blocks_compiled_one_by_one_share_their_graphs():
    model, inputs, graphs = randomise(mhc.transform(llama(5))), tokens() | {"use_cache": False}, []
    want = gradients(model, model(**inputs).logits.sin().sum())

    def backend(graph, example):
        graphs.append(fuse(graph))
        return graph

    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_same(gradients(model, model(**inputs).logits.sin().sum()), want)
    assert graphs == [(1, 2), (1, 2)]  # the first block, which expands, and all the others


def test_a_model_that_was_never_transformed_is_a_clear_error():
    converted("toy")
    with pytest.raises(Exception, match=r"mhc\.transform\(model\).*mhc\.backend\(model\)"):
        torch.compile(build("toy"), backend="mhc")(**tokens())


def test_backend_transforms_in_one_step():
    model, inputs = build("toy"), tokens()
    want = model(**inputs)
    with torch.no_grad():
        got = torch.compile(model, backend=mhc.backend(model, streams=2))(**inputs)
    assert mhc.report(model).options.streams == 2
    assert oracle.error(main_output(got), want) < 1e-5
