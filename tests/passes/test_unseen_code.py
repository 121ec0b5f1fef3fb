"""Exact or refused, on the paths that the conversion did not run."""

import copy
import functools
import inspect
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import mhc_compile as mhc
from tests import oracle
from tests.helpers import assert_same, randomise
from tests.passes import random_blocks
from tests.passes.small import IDS, WIDTH, Block, Net, behaviour, converts_exactly, flagged


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_random_blocks_are_exact_or_refused(seed):
    assert random_blocks.outcome(seed) in ("exact", "partly refused", "refused")


def test_most_random_blocks_convert():
    assert sum(random_blocks.outcome(seed) != "refused" for seed in range(20)) >= 16


class Normalises(Block):
    def forward(self, x):
        x = x + self.a(x)
        if self.flag:
            x = F.dropout(F.normalize(x, dim=-1), 0.3) * x.shape[-1] ** 0.5
            x[:, 0] *= 2
            x.data.clamp_(-1, 1)
        return x + self.b(x)


class ReturnsEarly(Block):
    def forward(self, x):
        x = x + self.a(x)
        y = self.b(x)
        if self.flag:
            return x
        return x + y


class InTraining(Block):
    def forward(self, x):
        x = x + self.a(x)
        if self.training:
            x = F.normalize(x, dim=-1)
        return x + self.b(x)


class NeedsLabels(Net):
    def forward(self, ids, wanted=None):
        logits = super().forward(ids)
        return F.cross_entropy(logits.flatten(0, 1), wanted.flatten()) if self.training else logits


class Scores(Net):
    def score(self, ids):
        x, states = self.embed(ids), ()
        for block in self.blocks[:2]:
            x = block(x)
            states = (*states, x.softmax(-1))
        return x[0, -1] @ x[1, -1], states


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = Net()

    def forward(self, ids):
        return self.body(ids)

    def first(self, ids):
        return self.body.blocks[0](self.body.embed(ids)).mean(-1)


@pytest.mark.parametrize("options", [{}, {"layers": [0, 1]}, {"variant": "single-pass"}], ids=str)
@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: Net(Normalises), flagged),
        (lambda: Net(ReturnsEarly), flagged),
        (lambda: Net(InTraining), lambda model: model(IDS)),
        (lambda: NeedsLabels(InTraining), lambda model: model(IDS, IDS)),
        (Scores, lambda model: model.score(IDS)),
        (Outer, lambda model: model.first(IDS)),
    ],
)
def test_other_branches_modes_and_methods_are_exact(make, call, options):
    converts_exactly(make(), call, **options)


@pytest.mark.parametrize("block", [Normalises, ReturnsEarly])
def test_such_a_path_keeps_the_streams_as_if_it_had_been_seen(block):
    plain = Net(block).double()
    unseen = randomise(mhc.transform(copy.deepcopy(plain)))
    for layer in plain.blocks:
        layer.flag = True
    seen = mhc.transform(plain)
    seen.load_state_dict(unseen.state_dict(), strict=False)
    assert_same(behaviour(unseen, flagged), behaviour(seen, flagged), 1e-9)


def test_such_a_path_runs_under_the_backend():
    model = randomise(mhc.transform(Net(Normalises, 2)))
    want = behaviour(model, flagged)[0]
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")
    assert oracle.error(behaviour(model, lambda _: compiled(IDS))[0], want) < 1e-5


class ChoosesItsSkip(Block):
    def forward(self, x):
        h = F.rms_norm(x, (WIDTH,))
        skip = h if self.flag else x
        x = skip + self.a(h)  # refused
        return x + self.b(x)


class EditsAView(Block):
    def forward(self, x):
        x = x + self.a(x)
        if self.flag:
            first = x[:, 0]
            first.mul_(2)  # refused
        return x + self.b(x)


class HasAnotherSite(Block):
    def forward(self, x):
        x = x + self.a(x)
        if self.flag:
            x = x + self.b(x)  # refused
        return x


@pytest.mark.parametrize("block", [ChoosesItsSkip, EditsAView, HasAnotherSite])
def test_what_cannot_be_made_exact_raises_at_the_users_line(block):
    model, (lines, first) = converts_exactly(Net(block)), inspect.getsourcelines(block)
    with pytest.raises(mhc.UnsupportedModel) as caught:
        flagged(model)
    assert caught.value.file == __file__ and "# refused" in lines[caught.value.line - first]


def test_the_report_lists_a_site_that_did_not_run_and_says_how_it_checked():
    text = str(mhc.report(mhc.transform(Net(HasAnotherSite))))
    assert "did not run during conversion" in text and "outputs and gradients in train mode" in text
    assert "in train mode the original raises AttributeError" in str(mhc.report(mhc.transform(NeedsLabels())))


class GivesWeights(Block):
    def forward(self, x):
        x = x + self.a(x)
        weights = (x @ x.mT).softmax(-1)
        return x + self.b(x), weights


class KeepsWeights(Net):
    def forward(self, ids):
        x, kept = self.embed(ids), []
        for block in self.blocks:
            x, weights = block(x)
            kept.append(weights)
        return self.head(x), kept


@pytest.mark.parametrize("layers", [None, [0, 1]])
def test_a_tensor_that_only_has_the_streams_width_is_left_alone(layers):
    converts_exactly(KeepsWeights(GivesWeights), lambda model: model(torch.arange(4 * WIDTH)[None]), layers=layers)


def test_a_first_block_that_is_moved_to_the_end_is_still_exact():
    class ScalesFirst(Block):
        def forward(self, x):
            x = x / x.shape[-1]
            return super().forward(x)

    def reversed_blocks(model):
        model.blocks = model.blocks[::-1]
        return model(IDS)

    converts_exactly(Net(ScalesFirst), reversed_blocks)


class EditsThroughALoop(Block):
    def forward(self, x):
        x = x + self.a(x)
        if self.flag:
            for row in x.unsqueeze(0)[None, 0]:
                row.data[0, 3:] = 0.5
            nn.ReLU(True)(x)
        return x + self.b(x)


class HooksItsGradient(Block):
    def forward(self, x):
        x = x + self.a(x)
        if x.requires_grad:
            x.retain_grad()
            x.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        return x + self.b(x)


class DropsItsBranch(Block):
    def forward(self, x):
        x = x + (0 if self.flag else self.a(x))
        return x + self.b(x)


@pytest.mark.parametrize("block", [EditsThroughALoop, HooksItsGradient, DropsItsBranch])
def test_indirect_edits_hooks_and_absent_branches_are_exact(block):
    converts_exactly(Net(block), flagged)


class Indirect(Net):
    @property
    def layers(self):
        return self.blocks

    def by_property(self, ids):
        x = self.embed(ids)
        for block in self.layers:
            x = block(x)
        return x.sum(-1)

    def by_reduce(self, ids):
        x = self.blocks[0](self.embed(ids))
        return functools.reduce(lambda h, block: block(h), self.blocks[1:], x).sum(-1)


@pytest.mark.parametrize("method", ["by_property", "by_reduce"])
def test_blocks_that_are_reached_in_a_way_that_cannot_be_followed_are_refused(method):
    with pytest.raises(mhc.UnsupportedModel, match=r"test_unseen_code.py:\d+: The blocks are called in a way"):
        getattr(converts_exactly(Indirect()), method)(IDS)


def test_a_branch_that_edits_its_input_is_refused():
    class Rectifies(Block):
        def forward(self, x):
            return x + self.a(F.relu(x, inplace=self.flag))

    with pytest.raises(mhc.UnsupportedModel, match="changed its input in place"):
        flagged(converts_exactly(Net(Rectifies)))


class ConvertsItself(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.plain = [copy.deepcopy(body)]
        mhc.transform(self, (IDS,))

    def forward(self, ids):
        return self.body(ids)

    def through_forward(self, ids):
        return self(ids)

    def past_forward(self, ids):
        return self.body(ids)


def in_sequence():
    return nn.Sequential(nn.Embedding(64, WIDTH), Block(), Block(), nn.Linear(WIDTH, 8))


@pytest.mark.parametrize("body", [Net, in_sequence])
@pytest.mark.parametrize("method", ["forward", "through_forward", "past_forward"])
def test_a_method_may_convert_its_own_model_and_call_a_whole_stack(body, method):
    model = ConvertsItself(body())
    assert oracle.error(getattr(model, method)(IDS), model.plain[0](IDS)) < 1e-5


def test_a_function_that_takes_the_model_first_is_outside_code():
    def forward(model):
        return mhc.transform(model).blocks[0](model.embed(IDS))

    assert forward(Net()).shape[-1] == 4 * WIDTH


def halve(x):
    x.mul_(0.5)


def test_an_edit_by_a_helper_is_made_before_the_next_checkpoint():
    class Halves(Block):
        def forward(self, x):
            x = super().forward(x) * 1
            if self.flag:
                halve(x)
            return x

    class Checkpointed(Net):
        def forward(self, ids):
            x = self.embed(ids)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return self.head(x)

    converts_exactly(Checkpointed(Halves), flagged)


class Registry(OrderedDict):
    def __getitem__(self, key):
        return super().__getitem__(key)()


ACTIVATIONS = Registry(tanh=nn.Tanh)


def test_a_registry_that_builds_what_is_read_from_it_is_left_as_it_was():
    class LooksUp(Block):
        def forward(self, x):
            return x + ACTIVATIONS["tanh"](self.a(x))

    converts_exactly(Net(LooksUp))
    assert isinstance(ACTIVATIONS["tanh"], nn.Tanh)
