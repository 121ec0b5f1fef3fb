"""Ways to write a residual model that the zoo does not have, and models that must be refused."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import mhc_compile as mhc
from mhc_compile.passes.capture.recorder import output_tensors
from tests import oracle, zoo
from tests.helpers import assert_same, build, gradients, llama, randomise
from tests.zoo import WIDTH, Attention, Block, LanguageModel, Residual, mlp, tokens


def residual(x, function):
    return x + function(x)


class FreeHelper(Block):
    def forward(self, x):
        return residual(x, lambda h: self.mlp(self.norm2(h)))


class MethodHelper(Block):
    def wrap(self, x, norm, function):
        return x + function(norm(x))

    def forward(self, x):
        return self.wrap(self.wrap(x, self.norm1, self.attn), self.norm2, self.mlp)


class BoundHelper(Block):
    def attend(self, x):
        return self.attn(self.norm1(x))

    def feed(self, x):
        return self.mlp(self.norm2(x))

    def wrap(self, x, function):
        return x + function(x)

    def forward(self, x):
        x = self.wrap(x, self.attend)
        return self.wrap(x, self.feed)


class Inherits(Block):
    def forward(self, x):
        return super().forward(x) * 0.9


class Private(Block):
    @torch.autocast("cpu", enabled=False)
    def __attend(self, x):
        return x + self.attn(self.norm1(x))

    def forward(self, x):
        def feed(h):
            return h + self.mlp(self.norm2(h))

        return feed(self.__attend(x))


class OneLine(Block):
    def forward(self, x): x = x + self.attn(self.norm1(x)); return x + self.mlp(self.norm2(x))  # fmt: skip  # noqa: E702


class AddsInPlace(Block):
    def forward(self, x):
        x = x.clone()
        x += self.attn(self.norm1(x.clone()))
        x.add_(self.mlp(self.norm2(x.clone())), alpha=0.5)
        return x


class Subtracts(Block):
    def forward(self, x):
        x = x - self.attn(self.norm1(x))
        return x - 0.5 * self.mlp(self.norm2(x))


class TrainingArm(Block):
    def forward(self, x):
        if self.training:  # noqa: SIM108
            x = x + F.dropout(self.attn(self.norm1(x)), 0.2)
        else:
            x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class TrunkDropout(Block):
    def forward(self, x):
        x = F.dropout(self.norm1(x + self.attn(x)), 0.2, self.training)
        return self.norm2(x + self.mlp(x))


class InlineNorm(Block):
    def forward(self, x):
        x = x + self.attn(x)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.norm1.weight
        return F.layer_norm(x + self.mlp(x), (x.size(-1),))


class LongInlineNorm(Block):
    def forward(self, x):
        x = x + self.attn(x)
        scale = x.pow(2).mean(-1, keepdim=True)
        x = x * torch.rsqrt(scale + 1e-6)
        return x + self.mlp(x)


class LearnedSkip(Block):
    def forward(self, x):
        x = self.norm2.weight * x + self.attn(self.norm1(x))
        return (x * self.norm1.weight[0] + self.mlp(x)) / 2


class SplitParallel(Block):
    def forward(self, x):
        h = self.norm1(x)
        x = x + self.attn(h)
        x = x + self.mlp(h)
        return x


class Transposes(Block):
    def forward(self, x):
        batch, length, width = x.shape
        x = x + self.attn(self.norm1(x))
        x = x.transpose(0, 1).reshape(length * batch, width)
        x = x + self.mlp(self.norm2(x))
        return x.view(length, batch, width).transpose(0, 1)


class ReusesInput(Block):
    def forward(self, x):
        h = x + self.attn(self.norm1(x))
        return h + self.mlp(self.norm2(h)) + 0.1 * x.tanh()


class Masks(Block):
    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        x[:, 0] += self.norm1.weight
        x = x.masked_fill(torch.arange(x.shape[1])[:, None] == 1, 0.5)
        return x + self.mlp(self.norm2(x))


class Dicts(Block):
    def forward(self, x):
        state = {"x": x}
        return {"x": state["x"] + self.attn(self.norm1(state["x"]))}["x"]


class FeedsItsOwnBranch(Block):
    def forward(self, x):
        return x + self.mlp(self.norm2(x + self.attn(self.norm1(x))))


class OnlyNorms(Block):
    def forward(self, x):
        x = x + self.norm1(x)
        return x + self.norm2.weight * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6))


class CountsBytes(Block):
    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        x = x * (x.nbytes / 1000)
        return x + self.mlp(self.norm2(x))


class SequentialSite(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def sequential_block():
    return nn.Sequential(SequentialSite(nn.LayerNorm(WIDTH), Attention()), SequentialSite(nn.LayerNorm(WIDTH), mlp()))


class Reinjects(LanguageModel):
    def trunk(self, x):
        start = x
        for block in self.blocks:
            x = block(0.9 * x + 0.1 * start)
        return x


class UNet(LanguageModel):
    def trunk(self, x):
        skips = []
        for block in self.blocks:
            x = block(x)
            skips.append(x)
        for block in self.blocks:
            x = block(x + skips.pop())
        return x


class Taps(LanguageModel):
    def forward(self, input_ids):
        x, states, auxiliary = self.embed(input_ids), (), 0
        for block in self.blocks:
            x = block(x)
            states += (x,)
            auxiliary = auxiliary + self.head(x)
        return self.head(self.norm(x)), auxiliary, torch.stack(states)


class Indexed(LanguageModel):
    def trunk(self, x):
        for i in range(len(self.blocks)):
            x = self.blocks[i].norm1(x + self.blocks[i].attn(x))
            x = self.blocks[i].norm2(x + self.blocks[i].mlp(x))
        return x


class ReturnsAList(Block):
    def forward(self, x):
        outputs = [super().forward(x)] + [None]  # noqa: RUF005
        return outputs


class TakesTheFirst(LanguageModel):
    def __init__(self):
        super().__init__(ReturnsAList)

    def trunk(self, x):
        for block in self.blocks:
            x = block(x)[0]
        return x


class Pairs(LanguageModel):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.ModuleList([Attention(), mlp()]) for _ in range(3))

    def trunk(self, x):
        for attend, feed in self.blocks:
            x = attend(x) + x
            x = feed(x) + x
        return x


class Checkpoints(LanguageModel):
    def trunk(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.training else block(x)
        return x


class Chained(LanguageModel):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*self.blocks)

    def trunk(self, x):
        return self.blocks(x)


class LoneHead(LanguageModel):
    def __init__(self):
        super().__init__()
        self.extra = Residual(mlp())

    def trunk(self, x):
        return self.extra(super().trunk(x))


class WholeStackSkip(LanguageModel):
    def trunk(self, x):
        return x + super().trunk(x)


class Flat(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Embedding(zoo.VOCAB, WIDTH), Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        )


class FusedNorm(nn.LayerNorm):
    def forward(self, y, skip=None):
        skip = y if skip is None else y + skip
        return super().forward(skip), skip


class FusedAddBlock(Block):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = FusedNorm(WIDTH), FusedNorm(WIDTH)

    def forward(self, y, skip):
        h, skip = self.norm1(y, skip)
        h, skip = self.norm2(self.attn(h), skip)
        return self.mlp(h), skip


BLOCKS = {
    FreeHelper: 2, MethodHelper: 4, BoundHelper: 4, Inherits: 4, Private: 4, OneLine: 4, AddsInPlace: 4, Subtracts: 4,
    TrainingArm: 4, TrunkDropout: 4, InlineNorm: 4, LongInlineNorm: 4, LearnedSkip: 4, SplitParallel: 2, Transposes: 4,
    ReusesInput: 4, Masks: 4, Dicts: 2, OnlyNorms: 4, FeedsItsOwnBranch: 2, sequential_block: 4,
    CountsBytes: 4,
}  # fmt: skip
MODELS = {
    Reinjects: 4,
    UNet: 8,
    Taps: 4,
    Indexed: 4,
    Pairs: 6,
    Checkpoints: 4,
    Chained: 4,
    LoneHead: 4,
    WholeStackSkip: 4,
    Flat: 4,
    TakesTheFirst: 4,
}
CASES = {block.__name__: (lambda block=block: LanguageModel(block), sites) for block, sites in BLOCKS.items()}
CASES |= {model.__name__: (model, sites) for model, sites in MODELS.items()}
CASES["FusedAdd"] = (lambda: zoo.DeferredModel(FusedAddBlock), 4)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("variant", ["mhc", "single-pass"])
def test_converts_and_starts_exact_in_both_modes(name, variant):
    plain, ids = CASES[name][0](), tokens(3, 5)["input_ids"]
    model = mhc.transform(copy.deepcopy(plain), variant=variant)
    report = mhc.report(model)
    assert (len(report.sites), {site.stack for site in report.sites}) == (CASES[name][1], {0})
    for training in False, True:
        results = []
        for each in plain, model:
            torch.manual_seed(0)
            results.append(dict(enumerate(output_tensors(each.train(training)(ids)))))
        assert_same(*results, 1e-5)
    grads = gradients(randomise(model), output_tensors(model(ids))[0].sin().sum())
    assert all(grads[f"{site.name}.phi"].any() for site in report.sites)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (LoneHead, "a lone residual"),
        (Reinjects, "adds an earlier state"),
        (zoo.ZOO["toy_adapter"].build, "inside the branch"),
    ],
)
def test_the_report_says_what_was_left_alone(model, reason):
    report = mhc.report(mhc.transform(model()))
    assert reason in str(report) and "x + self.attn(self.norm1(x))" in str(report)
    assert all(entry.file.endswith(".py") and entry.line for entry in report.left_alone)


@pytest.mark.parametrize("make", [lambda: llama(4), lambda: LanguageModel(TrunkDropout), Pairs])
@pytest.mark.parametrize("layers", [range(1), slice(1, None), [0, -1]])
def test_chosen_layers(make, layers):
    model, inputs = make().eval(), tokens()
    want, count = output_tensors(model(**inputs))[0], len(mhc.report(mhc.transform(make())).sites) // 2
    report = mhc.report(mhc.transform(model, layers=layers))
    assert {site.layer for site in report.sites} == set(
        range(count)[layers] if isinstance(layers, slice) else (i % count for i in layers)
    )
    assert oracle.error(output_tensors(model(**inputs))[0], want) < 1e-5


def test_a_padding_mask_does_not_take_torch_s_fast_path():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 48, batch_first=True)
    model, x = randomise(mhc.transform(nn.TransformerEncoder(layer, 2).eval())), torch.randn(2, 5, WIDTH)
    mask = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    want = model(x, src_key_padding_mask=mask)
    with torch.no_grad():
        assert oracle.error(model(x, src_key_padding_mask=mask), want) < 1e-5


def test_cross_attention_is_found_or_named():
    def make():
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**zoo.GPT, add_cross_attention=True))

    assert len(mhc.report(mhc.transform(make())).sites) == 6
    model = mhc.transform(make(), tokens())
    with pytest.raises(mhc.UnsupportedModel, match=r"ln_cross_attn.*example_inputs"):
        model(**tokens(), encoder_hidden_states=torch.randn(2, 3, WIDTH))


class SometimesAdds(Block):
    keep = True

    def forward(self, x):
        y = self.attn(self.norm1(x))
        if self.keep:
            x = x + y
        return x + self.mlp(self.norm2(x))


def test_an_add_that_is_skipped_later_does_not_lose_the_streams_silently():
    model = mhc.transform(LanguageModel(SometimesAdds))
    model.blocks[1].keep = False
    with pytest.raises(mhc.UnsupportedModel, match="not closed"):
        model(**tokens())


class NoResidual(Block):
    def forward(self, x):
        return self.mlp(self.norm2(self.attn(self.norm1(x))))


class Sly(Block):
    """It does not do the same twice, so no rewrite can be checked."""

    calls = itertools.count(1)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        x = x * next(self.calls)
        return x + self.mlp(self.norm2(x))


def without_source():
    namespace = {"Block": Block}
    exec("class Typed(Block):\n def forward(self, x): return x + self.attn(x)", namespace)
    return LanguageModel(namespace["Typed"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LanguageModel(NoResidual), "no residual site"),
        (lambda: LanguageModel(Sly), r"test_idioms.py:\d+: .*differs from its rewritten graph"),
        (without_source, "source is available.*Trace"),
        (lambda: nn.Conv2d(3, 3, 5), "example_inputs"),
    ],
)
def test_a_refused_model_is_left_as_it_was(make, message):
    model = make()
    before = [(module, type(module), set(vars(module)), dict(module._forward_hooks)) for module in model.modules()]
    with pytest.raises(mhc.UnsupportedModel, match=message):
        mhc.transform(model)
    assert [
        (module, type(module), set(vars(module)), dict(module._forward_hooks)) for module in model.modules()
    ] == before


def test_a_model_with_its_own_hyper_connections_is_recognised():
    from benchmarks.sweep_transformers import tiny_model

    with pytest.raises(mhc.AlreadyConverted, match="of its own"):
        mhc.transform(tiny_model(transformers.DeepseekV4ForCausalLM))


class KeepsOnRequest(LanguageModel):
    def forward(self, input_ids, keep=False):
        x, kept = self.embed(input_ids), []
        for block in self.blocks:
            x = block(x)
            if keep:
                kept.append(x[:, 0].detach())
        return self.head(x), kept


def test_a_stash_under_a_flag_that_was_off_is_collapsed():
    model, inputs = KeepsOnRequest().eval(), tokens() | {"keep": True}
    want = dict(enumerate(model(**inputs)[1]))
    assert_same(dict(enumerate(mhc.transform(model)(**inputs)[1])), want)


def test_a_deferred_add_under_a_reentrant_checkpoint_is_an_error():
    model = mhc.transform(build("toy_deferred"))
    y, skip = checkpoint(model.blocks[0], torch.randn(2, 3, WIDTH, requires_grad=True), None, use_reentrant=True)
    with pytest.raises(mhc.UnsupportedModel, match="use_reentrant=False"):
        y + skip
