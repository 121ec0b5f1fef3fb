"""A plan, put onto a new model, gives the model that it was read from. It can add routing and nothing else."""

import ast
import json
import textwrap

import pytest
import torch

import mhc_compile as mhc
from mhc_compile.runtime import patches, plan
from mhc_compile.runtime.errors import PlanDoesNotFit
from mhc_compile.runtime.record import records
from mhc_compile.runtime.vetting import only_adds_routing
from tests.helpers import randomise
from tests.passes import random_blocks
from tests.passes.small import Block, Net


def result(model, case):
    try:
        return [x.nan_to_num().tolist() for x in random_blocks.behaviour(model, *case)]
    except (mhc.UnsupportedModel, RuntimeError) as error:
        return type(error)


def check_seed(seed):
    build, options = random_blocks.model_of(seed)
    try:
        model = randomise(mhc.transform(build(), **options))
    except (mhc.UnsupportedModel, ValueError):
        return False
    record, again = records(model)[""], build()
    described = json.loads(json.dumps(plan.describe(model, record)))
    plan.apply(described, record.options, again, dict(again.named_modules(remove_duplicate=False)))
    again.load_state_dict(model.state_dict())
    for case in [
        ("forward", (False, False), False),
        ("forward", (True, True), True),
        ("features", (True, False), False),
    ]:
        assert result(again, case) == result(model, case), seed
    return True


def test_random_blocks():
    assert sum(map(check_seed, range(13))) > 6


ORIGINAL = """
def forward(self, x, name):
    y = getattr(self, name)(x)
    return x + self.f(y)
"""
EDITED = """
def forward(self, x, name):
    x, skip = self.f_mhc(x)
    y = getattr(self, name)(x)
    return self.mhc_streams(skip.write(self.f(y)))
"""


def is_accepted(text):
    return only_adds_routing(ast.parse(text).body[0], ast.parse(ORIGINAL).body[0])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    y =", "    import os\n    y ="),
        ("    y =", "    print(x)\n    y ="),
        ("    y =", "    name = self.config.name\n    y ="),
        ("    y =", "    self = x\n    y ="),
        ("    y =", "    self.f = x\n    y ="),
        ("getattr(self, name)", "getattr(skip, name)"),
        ("self.f(y)", "self.g(y)"),
        ("self.f(y)", "skip(y)"),
        ("self.f(y)", "self.f(y, 'text')"),
        ("f_mhc(x)", "f_mhc(print(x))"),
        ("f_mhc(x)", "f_mhc(x, terms=print())"),
        ("self.f(y)", "self.mhc_streams.each(print, y)"),
        ("self.f(y)", "self.mhc_streams.each(lambda y, z: self.f(y), y, print())"),
        ("self.f(y)", "self.mhc_streams.each(lambda y, z=print(): self.f(y), y)"),
        ("self.f(y)", "self.mhc_streams(self.f(y), at=print())"),
        ("self.f(y)", "self.mhc_streams.refuse(print()) or self.f(y)"),
        ("self.f(y)", "self.mhc_streams.apply(self.f(y))"),
        ("name):", "name, more=print()):"),
    ],
)
def test_code_of_a_checkpoints_own_is_refused(old, new):
    assert is_accepted(EDITED) and old in EDITED
    assert not is_accepted(EDITED.replace(old, new))


def test_a_patch_that_adds_code_is_not_applied():
    patch = patches.patch_of(Block, "forward") | {"changes": [[1, 1, "    print('hello')"]]}
    with pytest.raises(PlanDoesNotFit, match="do more than add routing"):
        patches.rewrite_of(Block, patch)


def test_comments_and_layout_do_not_count_and_code_does(tmp_path):
    model = mhc.transform(Net())
    patch = next(kind for kind in plan.describe(model, records(model)[""])["kinds"] if kind["class"] == "Block")
    text = '''
    class Block:
        def forward(self, x: "Tensor"):
            """Two sites."""
            x = x + self.a(  # the first
                x
            )
            return x + self.b(x)
    '''

    def block(text, name):
        (tmp_path / name).write_text(textwrap.dedent(text))
        exec(compile(textwrap.dedent(text), tmp_path / name, "exec"), namespace := {"torch": torch})
        return namespace["Block"]

    assert "a_mhc" in patches.rewrite_of(block(text, "same.py"), patch["methods"][0]).text
    with pytest.raises(PlanDoesNotFit, match=r"Block\.forward"):
        patches.rewrite_of(block(text.replace("x + self.b", "x - self.b"), "other.py"), patch["methods"][0])
