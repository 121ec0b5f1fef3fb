"""Loading a saved model beside loading the plain one: until the call returns, and until the first logits."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = {  # those of SmolLM2-135M, in bf16
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def _time_loading(folder):
    """In a new process, from the import of transformers on. Then again, with everything imported."""
    import resource

    import torch

    start = time.perf_counter()
    import transformers

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)

    transformers.logging.disable_progress_bar()
    load()
    first, peak, again = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for _ in range(5):
        start = time.perf_counter()
        load()
        again.append(time.perf_counter() - start)
    print(
        json.dumps({"first_seconds": first, "again_seconds": statistics.median(again), "peak_megabytes": peak / 1024})
    )


def run(small=False):
    import torch
    import transformers

    import mhc_compile as mhc

    config = transformers.LlamaConfig(**SIZES | ({"num_hidden_layers": 2, "vocab_size": 64} if small else {}))
    model, runs = transformers.LlamaForCausalLM(config), {"plain": [], "mhc": []}
    with tempfile.TemporaryDirectory() as root:
        model.to(torch.bfloat16).save_pretrained(Path(root, "plain"))
        mhc.transform(model).save_pretrained(Path(root, "mhc"))
        for name in list(runs) * (1 if small else 5):
            command = [sys.executable, "-m", "benchmarks.loading", Path(root, name)]
            runs[name].append(json.loads(subprocess.check_output(command)))
    return [
        {"name": name} | {key: statistics.median(row[key] for row in rows) for key in rows[0]}
        for name, rows in runs.items()
    ]


if __name__ == "__main__":
    _time_loading(sys.argv[1])
