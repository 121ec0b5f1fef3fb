"""Runs `mhc-compile tune` for Llama-7B's width without an installed package: `python -m benchmarks.tune FOLDER`."""

import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch

from mhc_compile.cli import app, tune
from mhc_compile.kernels.triton import tuning

MODEL = """
from benchmarks.whole import llama

def build():
    return llama(4, {width}, vocab_size=256)
"""


def main(folder, mock=False):
    model = Path(folder, "model.py")
    model.write_text(MODEL.format(width=128 if mock else 4096))
    flags = ["--tokens=272", "--seconds=30"] if mock else []
    with ExitStack() as stack:
        if mock:  # it has no values to check
            from tests.kernels.mock_gpu import MockGPU

            MockGPU("sm_90").install()
            stack.enter_context(patch.object(tune, "_gpu", return_value=torch.device("cpu")))
            stack.enter_context(patch.object(tuning, "fault_of", lambda call, want: call() and ""))
        stack.enter_context(redirect_stdout(stack.enter_context(Path(folder, "results.json").open("w"))))
        app.main(["tune", str(model), "--dtype=bfloat16", "--json", *flags])


if __name__ == "__main__":
    main(sys.argv[1], "--mock" in sys.argv)
