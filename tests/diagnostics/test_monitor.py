import json

import pytest
import torch

import mhc_compile as mhc
from tests import oracle
from tests.helpers import assert_same, converted, gradients
from tests.zoo import tokens


@pytest.mark.parametrize("variant", ["mhc", "hc", "single-pass", "identity", "lite"])
def test_the_numbers_follow_their_definitions(variant):
    iterations = {} if variant in ("identity", "lite") else {"sinkhorn_iters": 2}
    model, streams = converted("toy_looped", variant=variant, **iterations), []
    sites = mhc.report(model).sites
    for connection in {site.connection for site in sites}:
        connection.register_forward_hook(
            lambda _, args, out: streams.append(out[1].streams[..., :128].unflatten(-1, (4, 32)))
        )
    with mhc.monitor(model) as watching:
        for _ in range(2):
            streams.clear()
            model(**tokens())
    product = torch.eye(4)
    for site, x, row in zip(sites, streams, watching.sites, strict=True):
        _, write, mix = oracle.coefficients(x, *site.connection.parameters(), variant=variant, sinkhorn_iters=2)
        product = mix @ product
        assert row["backward_gain"] == pytest.approx(mix.sum(-2).abs().amax(-1).mean().item(), rel=1e-4)
        assert row["composite_forward_gain"] == pytest.approx(product.sum(-1).abs().amax(-1).mean().item(), rel=1e-4)
        assert row["write"] == pytest.approx(write.mean((0, 1)).tolist(), abs=1e-5)
    assert watching.sites[0]["spread"] == 0 < watching.sites[1]["spread"]
    assert json.loads(json.dumps(watching.scalars()))["mhc/sinkhorn_error"] == max(
        row["sinkhorn_error"] for row in watching.sites
    )


@pytest.mark.parametrize("how", ["eager", "checkpointed", "compiled"])
def test_it_changes_nothing_and_stops(tmp_path, how):
    model, inputs = converted("llama").train(), tokens() | {"use_cache": False}
    if how == "checkpointed":
        model.gradient_checkpointing_enable()
    run = torch.compile(model, backend="mhc", fullgraph=True) if how == "compiled" else model
    want = gradients(model, run(**inputs).logits.sin().sum())
    with mhc.monitor(run) as watching:
        assert_same(gradients(model, run(**inputs).logits.sin().sum()), want, 1e-6)
    recorded = watching.sites
    assert [row["name"] for row in recorded] == [site.name for site in mhc.report(run).sites]
    run(**inputs | tokens())
    assert watching.sites == recorded
    watching.plot(tmp_path / "routing.png")
    assert (tmp_path / "routing.png").stat().st_size > 10_000
