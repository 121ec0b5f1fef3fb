"""A plan's peak memory beside what two gloo ranks allocate: `python -m benchmarks.pipeline_memory`."""

from itertools import accumulate

import torch
import torch.distributed as dist
import transformers
from torch.profiler import ProfilerActivity, profile

import mhc_compile as mhc
from tests.ranks import on_ranks

SCHEDULES = ("1f1b", "interleaved", "zbv", "dualpipev")


def allocated_at_most(step):
    """Beyond what was there before, by the allocator's own record."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def ratio(schedule, microbatches, vocabulary=8192, width=64, layers=8, length=256):
    """This rank's predicted peak over its measured one, in a step with AdamW."""
    torch.manual_seed(0)
    sizes = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_attention_heads": 2,
        "num_hidden_layers": layers,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes))
    ids = torch.randint(vocabulary, (microbatches, length))
    pipe = mhc.pipeline(model, {"input_ids": ids, "labels": ids}, schedule, microbatches)
    optimizer, weights = torch.optim.AdamW(pipe.parameters()), sum(p.nbytes for p in pipe.parameters())
    for parameter in pipe.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    measured = 3 * weights + allocated_at_most(lambda: (pipe.step(input_ids=ids, labels=ids), optimizer.step()))
    return pipe.plan.peak_bytes(dist.get_rank()) / measured


def _table(cases):
    for case in cases:
        for schedule in SCHEDULES:
            dist.all_gather_object(ratios := [None] * dist.get_world_size(), ratio(schedule, **case))
            if not dist.get_rank():
                print(case, schedule, *(f"{value:.2f}" for value in ratios), flush=True)


if __name__ == "__main__":
    other = {"microbatches": 4, "vocabulary": 32000, "width": 256, "layers": 4, "length": 128}
    on_ranks(2, _table, [{"microbatches": 4}, {"microbatches": 32}, other, {"microbatches": 4, "vocabulary": 256}])
