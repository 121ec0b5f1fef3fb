"""A variant is one class. These two are defined here alone, and have other logit counts than any that ships."""

import copy

import pytest
import torch

import mhc_compile as mhc
from mhc_compile.kernels.variants import VARIANTS
from mhc_compile.kernels.variants.mhc import MHC
from tests import oracle
from tests.helpers import DEVICE, ENGINES, assert_same, build, gradients, randomise
from tests.zoo import tokens


@pytest.fixture
def variants():
    class SharedRow(MHC):
        """Every stream becomes the same weighted mean."""

        name, sinkhorn = "shared-row", False
        triton_mix = """
{% macro softmax() %}
    mix = tl.exp(tl.where(mix_real, mix, -1e30) - tl.max(mix, 2, keep_dims=True))
    mix /= tl.sum(mix, 2, keep_dims=True)
{%- endmacro %}
{% macro forward() %}
{{ softmax() }}
    mix += 0.0 * i
{%- endmacro %}
{% macro backward() %}
{{ softmax() }}
    d_mix = tl.sum(d_mix, 1, keep_dims=True)
    d_mix = mix * (d_mix - tl.sum(d_mix * mix, 2, keep_dims=True))
{%- endmacro %}
"""

        def mix_rows(self, streams):
            return 1

        def start_mix(self, streams):
            return torch.zeros(streams, dtype=torch.float64)

        def mix(self, spec, logits):
            return logits.softmax(1).expand(spec.streams, -1, -1)

    class WithoutKernels(SharedRow):
        name = "without-kernels"

        def mix(self, spec, logits):
            return super().mix(spec, 2 * logits)

    yield
    del VARIANTS[SharedRow.name], VARIANTS[WithoutKernels.name]


def test_it_converts_exactly_and_its_kernels_agree_with_its_pytorch(variants):
    plain, inputs, results = build("toy").to(DEVICE), {"input_ids": tokens(1, 3)["input_ids"].to(DEVICE)}, []
    for kernels in ENGINES:
        model = mhc.transform(copy.deepcopy(plain), variant="shared-row", streams=3, kernels=kernels)
        assert mhc.report(model).sites[0].connection.phi.shape == (9, 96)
        assert oracle.error(model(**inputs), plain(**inputs)) < 1e-5
        results.append(gradients(model, randomise(model)(**inputs).sin().sum()))
    for result in results[1:]:
        assert_same(result, results[0])


def test_one_without_kernels_or_an_unknown_name_never_computes_another(variants):
    with pytest.raises(ValueError, match="has no kernels"):
        mhc.Connection(8, variant="without-kernels", kernels="triton")(torch.randn(2, 8))
    with pytest.raises(ValueError, match="variant must be one of"):
        mhc.Connection(8, variant="unheard-of")
