"""A converted model in use: its starting values, its derivatives, hooks, and layers that come and go."""

import copy

import pytest
import torch
import transformers
from torch import nn

import mhc_compile as mhc
from tests import oracle, zoo
from tests.helpers import assert_same, gradients, llama, randomise
from tests.passes.small import IDS, WIDTH, Net


def routing(model):
    return {name: parameter.detach().clone() for name, parameter in mhc.routing_parameters(model)}


@pytest.fixture
def fresh_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


class Initialises(Net):
    def init_weights(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter)


def overwrite(module):
    for parameter in module.parameters(recurse=False):
        nn.init.normal_(parameter)


@pytest.mark.parametrize("make", [Initialises, llama])
@pytest.mark.parametrize("start", ["meta", "cpu"])
def test_the_routing_survives_to_empty_and_the_models_own_initialisers(fresh_memory_is_nan, make, start):
    want = routing(mhc.transform(make(), collapse="learned"))
    with torch.device(start):
        model = make()
    mhc.transform(model, collapse="learned").to_empty(device="cpu").init_weights()
    assert_same(routing(model.apply(overwrite)), want, 0)


def test_a_plain_checkpoint_that_is_assigned_to_a_meta_model_starts_exact():
    with torch.device("meta"):
        model = mhc.transform(Net())
    plain = Net()
    model.load_state_dict(plain.state_dict(), strict=False, assign=True)
    assert oracle.error(model(IDS), plain(IDS)) < 1e-5


def test_a_class_that_converts_itself_loads_a_plain_folder_with_starting_routing(tmp_path, fresh_memory_is_nan):
    class Converted(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            mhc.transform(self)

    plain = llama().eval()
    plain.save_pretrained(tmp_path)
    assert_same(routing(Converted.from_pretrained(tmp_path)), routing(mhc.transform(plain)), 0)


def test_a_partial_load_leaves_trained_routing_as_it_is():
    model = randomise(mhc.transform(Net()))
    want = routing(model)
    model.load_state_dict(Net().state_dict(), strict=False)
    assert_same(routing(model), want, 0)


def test_state_dicts_can_be_averaged():
    model = randomise(mhc.transform(Net()))
    want = model(IDS)
    model.load_state_dict({key: (value + value + value) / 3 for key, value in model.state_dict().items()})
    assert oracle.error(model(IDS), want) < 1e-5


@pytest.mark.parametrize("variant", ["mhc", "single-pass"])
def test_torch_func_has_every_derivative(variant):
    model = randomise(mhc.transform(Net().double(), variant=variant))
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def loss(weights):
        return torch.func.functional_call(model, weights, (IDS,)).sin().sum()

    grads = torch.func.grad(loss)(weights)
    assert_same(grads, gradients(model, model(IDS).sin().sum()), 1e-9)
    assert oracle.error(torch.vmap(model)(IDS[:, None])[:, 0], model(IDS)) < 1e-12
    step = {name: torch.randn_like(weight) for name, weight in weights.items()}
    slope = sum((grads[name] * step[name]).sum() for name in step)
    assert torch.allclose(torch.func.jvp(loss, (weights,), (step,))[1], slope)
    ahead, behind = (torch.func.grad(loss)({k: weights[k] + e * step[k] for k in step}) for e in (1e-7, -1e-7))
    curvature = torch.func.jvp(torch.func.grad(loss), (weights,), (step,))[1]
    assert_same(curvature, {name: (ahead[name] - behind[name]) / 2e-7 for name in step}, 1e-4)


def test_a_gradient_of_a_gradient_is_refused_and_the_first_is_right():
    model = randomise(mhc.transform(Net()))
    want, weight = gradients(model, model(IDS).square().sum()), model.embed.weight
    [grad] = torch.autograd.grad(model(IDS).square().sum(), weight, create_graph=True)
    assert torch.equal(grad, want["embed.weight"])
    for parameter in weight, model.head.weight, model.blocks[1].a[1].weight:
        with pytest.raises(mhc.UnsupportedModel, match=r"torch\.func"):
            torch.autograd.grad(grad.square().sum(), parameter, retain_graph=True)


@pytest.mark.parametrize(
    "edit", [lambda x: x.data.clamp_(-0.5, 0.5), lambda x: x.detach().numpy().clip(0, out=x.detach().numpy())]
)
def test_an_edit_that_autograd_cannot_see_starts_a_new_group(edit):
    results = []
    for size in False, 6:
        torch.manual_seed(0)
        model = randomise(mhc.transform(Net(), recompute=size))
        model.blocks[1].register_forward_hook(lambda _, args, out: (edit(out), None)[1])
        results.append(gradients(model, model(IDS).sin().sum()))
    assert_same(*results, 0)


def test_hidden_states_retain_their_gradients():
    plain, results = llama(3).double(), []
    for model in plain, mhc.transform(copy.deepcopy(plain)):
        output = model(IDS, output_hidden_states=True)
        for state in output.hidden_states:
            state.retain_grad()
        (output.logits.sin().sum() + output.hidden_states[1].square().sum()).backward()
        results.append({i: state.grad for i, state in enumerate(output.hidden_states)})
    assert_same(*results, 1e-5)


def test_a_hook_reads_and_steers_the_trunk_as_the_error_says():
    plain, direction, seen = Net(), torch.randn(WIDTH), []
    model = mhc.transform(copy.deepcopy(plain))

    def steer(block, args, out):
        seen.append(out)
        return out + direction

    def steer_streams(block, args, out):
        streams = mhc.streams_of(block)
        seen.append(streams(out))
        return streams.add(out, direction)

    plain.blocks[1].register_forward_hook(steer)
    with model.blocks[1].register_forward_hook(steer), pytest.raises(mhc.UnsupportedModel, match=r"hook.*streams_of"):
        model(IDS)
    model.blocks[1].register_forward_hook(steer_streams)
    assert oracle.error(model(IDS), plain(IDS)) < 1e-5 and oracle.error(*seen[-2:]) < 1e-5


CHANGES = {
    "deleted": lambda layers: [layers[0], layers[2]],
    "copied": lambda layers: [*layers, copy.deepcopy(layers[1])],
    "reordered": lambda layers: [layers[2], layers[0], layers[1]],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layers", [None, [0, 1, 2]])
def test_report_monitor_planning_and_saving_follow_the_layers(tmp_path, change, layers):
    model = randomise(mhc.transform(llama(3, use_cache=False).eval(), layers=layers))
    model.model.layers = nn.ModuleList(CHANGES[change](model.model.layers))
    count = model.config.num_hidden_layers = len(model.model.layers)
    want = [c for layer in model.model.layers for c in (layer.self_attn_mhc, layer.mlp_mhc)]
    assert [site.connection for site in mhc.report(model).sites] == want
    with mhc.monitor(model) as watching:
        logits = model(IDS).logits
    assert [row["name"] for row in watching.sites] == [site.name for site in mhc.report(model).sites]
    assert mhc.plan_pipeline(model, {"input_ids": IDS}, 2, 2).stages[-1].layers.stop == count
    model.save_pretrained(tmp_path)
    assert oracle.error(mhc.from_pretrained(tmp_path)(IDS).logits, logits) < 1e-6


@pytest.mark.parametrize("change", CHANGES)
def test_the_report_follows_the_layers_of_an_inline_site(change):
    model, order = zoo.InlineModel(), []
    model.blocks.append(zoo.Block())
    mhc.transform(model)
    model.blocks = nn.ModuleList(CHANGES[change](model.blocks))
    for connection in (module for module in model.modules() if isinstance(module, mhc.Connection)):
        connection.register_forward_hook(lambda module, *_: order.append(module))
    model(IDS)
    assert [site.connection for site in mhc.report(model).sites] == order


def test_repeated_layers_fold_in_the_table():
    table = str(mhc.report(mhc.transform(llama(8))))
    assert "model.layers.*.mlp_mhc (8)" in table and table.count("_mhc") == 2


def test_an_initialiser_that_loads_a_checkpoint_keeps_what_it_loaded():
    class Resumes(Net):
        def init_from_checkpoint(self, state):
            self.load_state_dict(state)

    source, model = randomise(mhc.transform(Resumes())), mhc.transform(Resumes())
    model.init_from_checkpoint(source.state_dict())
    assert_same(routing(model), routing(source), 0)


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_works_and_batched_gradients_are_refused():
    model = randomise(mhc.transform(Net()))
    assert oracle.error(torch.jit.trace(model, IDS)(IDS.flip(1)), model(IDS.flip(1))) < 1e-5
    with pytest.raises(mhc.UnsupportedModel, match="jacrev"):
        torch.autograd.grad(model(IDS).sum(), model.embed.weight, torch.ones(2), is_grads_batched=True)
