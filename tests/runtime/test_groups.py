import gc
import itertools
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mhc_compile as mhc
from examples.gpt import GPT, GPTConfig
from mhc_compile.diagnostics import measure
from mhc_compile.passes.capture.recorder import output_tensors
from mhc_compile.runtime import groups as recompute
from mhc_compile.runtime.options import Options
from tests.helpers import assert_same, converted, gradients, llama, randomise
from tests.zoo import tokens


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *itertools.product(["gpt2", "bert", "opt", "toy_looped", "toy_inject"], ["mhc", "hc", "single-pass"]),
        *[("gpt2", "identity"), ("toy_looped", "lite"), ("bert", "dual")],
    ],
)
def test_gradients_are_bit_equal_with_dropout_side_consumers_and_a_retained_graph(name, variant):
    inputs, results = tokens() | ({} if "toy" in name else {"output_hidden_states": True}), []
    for size in False, 3:
        model = converted(name, variant=variant, recompute=size).train()
        torch.manual_seed(0)
        loss = sum(x.sin().sum() for x in output_tensors(model(**inputs)))
        loss.backward(retain_graph=True)
        results.append(gradients(model, loss))
    assert_same(*results, 0)


@pytest.mark.parametrize("backend", [None, "mhc"])
def test_32_sites_keep_under_2_5_widths_and_match_the_prediction(backend):
    plain, inputs, kept = llama(16, hidden_size=256), tokens(2, 16) | {"use_cache": False}, []
    model = mhc.transform(llama(16, hidden_size=256))
    for each in plain, model:
        torch.compiler.reset()
        run = torch.compile(each, backend=backend if each is model else "inductor") if backend else each
        kept.append(measure.saved_bytes(each, lambda run=run: run(**inputs)))
    extra = kept[1] - kept[0]
    assert extra <= 2.5 * 256 * 4 * 32 * 32
    if backend is None:
        assert extra == pytest.approx(mhc.report(model).predicted_bytes(32), rel=0.1)


@pytest.mark.parametrize(("size", "alive"), [(False, 8), (4, 2), (3, 3)])
def test_only_one_copy_of_the_streams_a_group_stays_alive_and_no_branch_reruns(size, alive):
    model, storages, calls = randomise(mhc.transform(GPT(GPTConfig(width=16)), recompute=size)), [], []
    for site in mhc.report(model).sites:
        site.connection.register_forward_hook(
            lambda _, args, out: storages.append(weakref.ref(out[1].streams.untyped_storage()))
        )
    model.blocks[0].attn.register_forward_hook(lambda *_: calls.append(1))
    gc.disable()
    try:
        loss = model(torch.randint(256, (2, 5))).sum()
        assert sum(storage() is not None for storage in storages) == alive == len(mhc.report(model).groups)
        loss.backward()
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()
    assert calls == [1]


def test_a_hook_that_changes_the_streams_in_place_starts_a_new_group():
    results, inputs = [], tokens()
    for size in False, 4:
        model = converted("toy", recompute=size)
        model.blocks[0].register_forward_hook(lambda _, args, out: out.mul_(2))
        results.append(gradients(model, model(**inputs).sin().sum()))
    assert_same(*results, 0)


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 9))
def test_groups_cover_the_sites_and_never_span_a_trunk_op(follows, size):
    groups = recompute.groups(follows, [size] * len(follows))
    assert [i for group in groups for i in group] == list(range(len(follows)))
    assert all(len(group) <= size and all(follows[i] for i in group[1:]) for group in groups)


def test_the_group_size_follows_the_formula():
    assert [recompute.group_size(Options(), sites) for sites in (2, 32, 122)] == [1, 4, 9]
    assert recompute.group_size(Options(), 32, in_flight=8) == 16


def test_a_trunk_that_forks_replays_each_arm_on_its_own():
    results, x = [], torch.randn(2, 5, 16)
    for size in False, 8:
        torch.manual_seed(0)
        model = randomise(mhc.transform(GPT(GPTConfig(width=16)), recompute=size))
        shared = model.blocks[0](x)
        arms = [model.blocks[1](shared), model.blocks[2](shared)]
        ends = [model.blocks[3](arm) for arm in arms]
        results.append(gradients(model, sum(end.sin().sum() for end in ends)))
    assert_same(*results, 0)
