"""Runs a test's function on several gloo ranks."""

import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def _rank(rank, world, store, function, arguments):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=90), world, rank)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(world, function, *arguments):
    """The ranks fork from a server that has imported the heavy packages once."""
    mp.set_forkserver_preload(
        [
            "mhc_compile.scheduler.private_pipelining",
            "transformers.models.llama.modeling_llama",
            "tests.helpers",
            "tests.plans",
        ]
    )
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(_rank, (world, f"{folder}/store", function, arguments), world, start_method="forkserver")
