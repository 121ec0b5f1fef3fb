"""A pipeline computes the loss that one process does, or refuses."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import mhc_compile as mhc
from tests import zoo
from tests.helpers import randomise
from tests.passes.small import Block, Net
from tests.plans import IDS, assert_gradients, decoder
from tests.ranks import on_ranks

LABELS = IDS.masked_fill(torch.arange(6) >= torch.tensor([6, 2, 0, 0, 3, 5, 6, 2])[:, None], -100)
"""The second of four microbatches is all padding."""


def check(model, inputs, want, schedule="1f1b", target=None, **settings):
    reference, pipe = copy.deepcopy(model), mhc.pipeline(model, inputs, schedule, 4, **settings)
    (loss := want(reference)).backward()
    assert abs(pipe.step(**inputs, target=target) - loss) < 1e-6
    assert_gradients(((name, p) for name, p in pipe.named_parameters() if p.grad is not None), reference)
    assert abs(pipe.evaluate(**inputs, target=target) - want(reference.eval())) < 1e-6


def by_microbatch(function):
    return lambda model: sum(function(model, ids) for ids in IDS.chunk(4)) / 4


def cross_entropy(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def by_hand(logits, target):
    each = F.cross_entropy(logits.mT, target, reduction="none")
    return each.sum() / (target != -100).sum().clamp(min=1) + 0.1 * logits.logsumexp(-1).square().mean()


def selected(logits, target):
    return F.cross_entropy(logits[target > 3], target[target > 3], weight=torch.linspace(1, 2, 32).double())


def summed(logits, target):
    return F.cross_entropy(logits.mT, target, reduction="sum")


def each_token(logits, target):
    return F.cross_entropy(logits.mT, target, reduction="none")


SPELLINGS = [
    summed,
    lambda y, t: 0.5 * summed(y, t) / (t != -100).sum(),
    lambda y, t: (summed(y[:, :3], t[:, :3]) + summed(y[:, 3:], t[:, 3:])) / (t != -100).type_as(y).sum(),
    lambda y, t: summed(y, t) / (t != -100).sum().item(),
    lambda y, t: summed(y, t) / int((t != -100).sum()) + y.square().sum() / y.numel(),
    lambda y, t: summed(y, t) / 48,
    lambda y, t: each_token(y, t)[t != -100].mean(),
    lambda y, t: (each_token(y, t) * ((t != -100) / (t != -100).sum())).sum(),
    lambda y, t: cross_entropy(y, t) + (y.logsumexp(-1) * (t > 0)).sum() / (t > 0).sum().clamp(min=1),
]


def spellings():
    for loss_fn in SPELLINGS:
        torch.manual_seed(0)
        want = lambda model, loss_fn=loss_fn: loss_fn(model(IDS), LABELS)  # noqa: E731
        check(randomise(mhc.transform(Net(layers=2).double())), {"ids": IDS}, want, target=LABELS, loss_fn=loss_fn)
    inputs = {"input_ids": IDS, "labels": LABELS, "num_items_in_batch": 50}
    check(decoder("llama"), inputs, lambda model: model(**inputs).loss)
    inputs = {"input_ids": IDS, "labels": LABELS, "attention_mask": (LABELS != -100).long()}
    pipe = mhc.pipeline(decoder("mixtral", config={"attn_implementation": "sdpa"}), inputs, "1f1b", 4)
    assert pipe.step(**inputs).isfinite() and all(p.grad.isfinite().all() for p in pipe.parameters())


def ignored_tokens():
    inputs = {"input_ids": IDS, "labels": LABELS}
    check(decoder("llama", 4), inputs, lambda model: model(**inputs).loss, "zbv")
    for loss_fn in cross_entropy, by_hand, selected, lambda y, t: cross_entropy(y[:, :-1], t[:, 1:]):
        want = lambda model, loss_fn=loss_fn: loss_fn(model(IDS).logits, LABELS)  # noqa: E731
        check(decoder("llama"), {"input_ids": IDS}, want, target=LABELS, loss_fn=loss_fn)
    torch.manual_seed(0)
    two_losses = transformers.BertForPreTraining(transformers.BertConfig(**zoo.TEXT)).double().eval()
    inputs |= {"next_sentence_label": IDS[:, 0] % 2}
    check(randomise(mhc.transform(two_losses)), inputs, lambda model: model(**inputs).loss)


def experts():
    inputs, want = {"input_ids": IDS, "labels": IDS}, by_microbatch(lambda model, ids: model(ids, labels=ids).loss)
    for schedule in "1f1b", "interleaved", "zbv", "dualpipev":
        check(decoder("mixtral", 4), inputs, want, schedule)

    def loss_fn(logits, target, outputs):
        return cross_entropy(logits[:, :-1], target[:, 1:]) + 0.5 * outputs.aux_loss

    check(decoder("mixtral"), {"input_ids": IDS}, want, target=IDS, loss_fn=loss_fn)
    with pytest.raises(ValueError, match="auxiliary loss"):
        mhc.pipeline(decoder("mixtral"), {"input_ids": IDS}, "1f1b", 4, loss_fn=cross_entropy)
    with pytest.raises(ValueError, match="Pass labels="):
        mhc.pipeline(decoder("mixtral"), {"input_ids": IDS}, "1f1b", 4)


class AddsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


class Balanced(Block):
    way = "returned"

    def forward(self, x):
        x = x + self.a(x)
        y = self.b(x)
        extra = y.square().mean()
        if self.way == "attribute":
            self.extra = extra
        if self.way == "list":
            PILE.append(extra)
        x = x + (AddsGradient.apply(y, extra) if self.way == "gradient" else y)
        return x, extra if self.way == "returned" else None


PILE = []


class WithExtras(Net):
    def forward(self, ids):
        x, total = self.embed(ids), 0
        PILE.clear()
        for block in self.blocks:
            x, extra = block(x)
            total = total if extra is None else total + extra
        total = total + sum(PILE) + sum(block.extra for block in self.blocks if block.way == "attribute")
        return cross_entropy(self.head(x), ids) + total


class OnlyLogits(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x, _ = block(x)
        return self.head(x)


def own_auxiliary_losses():
    for Balanced.way in "returned", "attribute", "gradient", "list":
        torch.manual_seed(0)
        model = randomise(mhc.transform(WithExtras(Balanced, 4).double()))
        if Balanced.way == "list":
            with pytest.raises(ValueError, match="cannot be cut"):
                mhc.pipeline(model, (IDS,), "1f1b", 4)
        else:
            check(model, {"ids": IDS}, lambda model: model(IDS), "dualpipev")
    Balanced.way = "attribute"
    model = randomise(mhc.transform(OnlyLogits(Balanced, 4).double()))

    def loss_fn(logits, target, model=model):
        return cross_entropy(logits, target) + sum(block.extra for block in model.blocks)

    check(model, {"ids": IDS}, lambda model: loss_fn(model(IDS), LABELS, model), target=LABELS, loss_fn=loss_fn)


class Shuffled(Net):
    def forward(self, ids):
        order = torch.rand(ids.shape[1], device=ids.device).argsort()
        x = self.embed(ids)[:, order]
        for block in self.blocks:
            x = block(x)
        return self.head(x)[:, order.argsort()]


class SkipsInTraining(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for i, block in enumerate(self.blocks):
            x = block(x)
            if i == 0:
                early = x
        return self.head(x + early if self.training else x)


class Dropping(Block):
    def __init__(self):
        super().__init__()
        self.a.append(nn.Dropout())


def random_draws():
    torch.manual_seed(0)
    model, want = randomise(mhc.transform(Shuffled(layers=4).double())), lambda model: cross_entropy(model(IDS), IDS)
    check(model, {"ids": IDS}, want, "dualpipev", target=IDS, loss_fn=cross_entropy)
    with pytest.raises(ValueError, match="cannot be cut"):
        mhc.pipeline(mhc.transform(SkipsInTraining(layers=4)), (IDS,), "1f1b", 4, loss_fn=cross_entropy)

    model, masks = mhc.transform(Net(Dropping, 2)), []
    pipe = mhc.pipeline(model, (IDS,), "1f1b", 4, loss_fn=cross_entropy)
    model.blocks[torch.distributed.get_rank()].a.register_forward_hook(lambda *call: masks.append(call[2] == 0))
    for _ in range(2):
        pipe.step(IDS, target=IDS)
    torch.distributed.all_gather_object(everyones := [None, None], masks)
    assert len({str(mask.tolist()) for masks in everyones for mask in masks}) == 16


@pytest.mark.parametrize("scenario", [spellings, ignored_tokens, experts, own_auxiliary_losses, random_draws])
def test_on_two_ranks(scenario):
    on_ranks(2, scenario)
