import jinja2
import pytest
import torch

from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.triton import generate, survey


@pytest.mark.parametrize("typo", ["{{ n_paded }}", "{% if has.WIEGHT %}{% endif %}", "{% if tile.block %}{% endif %}"])
def test_a_misspelt_name_in_a_template_is_an_error(monkeypatch, typo):
    kernel = survey.launches(Spec(), 64, torch.bfloat16)[0].kernel
    monkeypatch.setattr(generate.templates, "get_template", lambda name: generate.templates.from_string(typo))
    with pytest.raises(jinja2.UndefinedError):
        generate.source(kernel)


def test_planned_traffic():
    assert survey.traffic(Spec()) == {"project": 9, "read": 5, "inner_products": 10, "streams_backward": 14}
    assert sum(survey.traffic(Spec(), fused=False).values()) == 46


def test_planned_traffic_of_the_single_pass_variant():
    units = survey.traffic(Spec(variant="single-pass"))
    assert units == pytest.approx(
        {"project": 10, "read": 2, "parameters_backward": 5, "single_pass_backward": 15}, abs=0.02
    )
