import json
from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mhc_compile as mhc
from benchmarks import pipeline_memory
from mhc_compile.diagnostics import measure
from mhc_compile.scheduler import private_pipelining
from mhc_compile.scheduler.partition import partition
from tests.helpers import converted, llama
from tests.ranks import on_ranks
from tests.zoo import ZOO, tokens


@given(
    st.lists(st.integers(1, 50), min_size=1, max_size=9),
    st.integers(1, 5),
    st.integers(1, 9),
    st.sets(st.integers(1, 8)),
)
def test_the_partition_equals_brute_force(costs, stages, longest, blocked):
    def allowed(stage, start, stop):
        return stop - start <= longest + stage and start not in blocked

    def slowest(starts):
        return max(sum(costs[a:b]) for a, b in pairwise([*starts, len(costs)]))

    every = [[0, *cuts] for cuts in combinations(range(1, len(costs)), stages - 1)]
    valid = [
        starts for starts in every if all(allowed(i, *ends) for i, ends in enumerate(pairwise([*starts, len(costs)])))
    ]
    found = partition(costs, stages, allowed)
    assert (found in valid and slowest(found) == min(map(slowest, valid))) if valid else found is None


@pytest.fixture(scope="module")
def model():
    return mhc.transform(llama(8))


def test_the_simulated_1f1b_has_the_textbook_bubble(model):
    plan = mhc.plan_pipeline(model, tokens(8), 4, 8, costs=[(1.0, 2.0)] * 8)
    assert plan.step_seconds == pytest.approx((8 + 3) * 6, rel=1e-6)
    assert plan.bubble == pytest.approx(3 / 11, rel=1e-5)
    assert [stage.in_flight for stage in plan.stages] == [4, 3, 2, 1]
    assert [stage.bytes_sent for stage in plan.stages] == [7 * 4 * 32 * 4] * 3 + [0]
    assert plan.stages[0].group > plan.stages[-1].group


@pytest.mark.parametrize("schedule", ["interleaved", "zbv", "dualpipev"])
def test_two_stages_a_rank_shrink_the_bubble(model, tmp_path, schedule):
    plan = mhc.plan_pipeline(model, tokens(8), 4, 8, schedule, costs=[3.0] * 8)
    assert plan.bubble < 0.2
    assert [stage.rank for stage in plan.stages] == [
        0,
        1,
        2,
        3,
        *([0, 1, 2, 3] if schedule == "interleaved" else [3, 2, 1, 0]),
    ]
    assert "predicted" in str(plan) and len(json.loads(json.dumps(plan.to_dict()))["stages"]) == 8
    plan.plot(tmp_path / "timeline.png")
    assert (tmp_path / "timeline.png").stat().st_size > 10_000


def test_a_heavy_head_gets_fewer_layers_and_a_plain_model_stays_plain():
    model = llama(8, vocab_size=3000)
    first, last = mhc.plan_pipeline(model, tokens(8), 2, 4).stages
    assert len(first.layers) > len(last.layers)
    assert not list(mhc.routing_parameters(model))


def test_predicted_activations_are_near_the_measured_ones(model):
    inputs = tokens(4, 64) | {"use_cache": False}
    [stage] = mhc.plan_pipeline(model, inputs, 1, 1).stages
    assert stage.peak_bytes - 16 * stage.parameters == pytest.approx(
        measure.saved_bytes(model, lambda: model(**inputs)), rel=0.3
    )


def test_a_memory_cap_moves_layers_off_the_first_rank(model):
    free = mhc.plan_pipeline(model, tokens(16, 64), 2, 2)
    capped = mhc.plan_pipeline(model, tokens(16, 64), 2, 2, memory_cap=0.99 * free.peak_bytes(0))
    assert len(capped.stages[0].layers) < len(free.stages[0].layers)
    assert max(map(capped.peak_bytes, range(2))) <= 0.99 * free.peak_bytes(0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ranks": 5, "schedule": "zbv"}, "only 8 layers"),
        ({"microbatches": 2}, "at least 4 microbatches"),
        ({"microbatches": 4, "schedule": "dualpipev"}, "at least 8 microbatches"),
        ({"microbatches": 5}, "does not divide"),
        ({"memory_cap": 1000}, "memory cap"),
        ({"schedule": "gpipe"}, "schedule must be"),
        ({"ranks": 0}, "ranks must be"),
        ({"cuts": [3, 3, 4]}, "rising"),
        ({"costs": [1]}, "each of the 8 layers"),
    ],
)
def test_impossible_requests(model, settings, message):
    with pytest.raises(ValueError, match=message):
        mhc.plan_pipeline(model, tokens(8), **settings)


@pytest.mark.parametrize("name", ["t5", "toy_deferred"])
def test_a_cut_that_other_tensors_cross_is_refused(name):
    with pytest.raises(ValueError, match=r"cannot be cut.*also uses a tensor made at"):
        mhc.plan_pipeline(converted(name), ZOO[name].inputs(8), 2 if "toy" in name else 4)


def test_one_stream_for_all_messages_is_never_faster(model, monkeypatch):
    def seconds(schedule, one_stream):
        monkeypatch.setattr(private_pipelining, "ONE_STREAM", one_stream)
        slow_link = mhc.Hardware(link_bytes=7 * 4 * 32 * 4 / 0.5)
        return mhc.plan_pipeline(model, tokens(8), 4, 8, schedule, costs=[3.0] * 8, hardware=slow_link).step_seconds

    assert all(seconds(schedule, True) >= seconds(schedule, False) for schedule in ("1f1b", "interleaved", "zbv"))
    assert seconds("dualpipev", True) > 1.1 * seconds("dualpipev", False)


def test_the_logits_count():
    with torch.device("meta"):
        model = llama(8, vocab_size=128256).bfloat16()
    plan = mhc.plan_pipeline(model, {"input_ids": torch.zeros(8, 4096, dtype=torch.long)}, 2, 4)
    assert plan.peak_bytes(1) > 3 * 4 * 2 * 4096 * 128256 > 10 * plan.peak_bytes(0)


def check_peaks(microbatches):
    for schedule in pipeline_memory.SCHEDULES:
        assert pipeline_memory.ratio(schedule, microbatches, length=128) == pytest.approx(1, abs=0.15), schedule


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [4, 32])
def test_the_predicted_peak_is_near_the_measured_one(microbatches):
    on_ranks(2, check_peaks, microbatches)
