"""Trains distilgpt2 in bf16 on the Triton kernels and on the PyTorch path: `python -m benchmarks.pretrained`.

Both run through the backend on the same text. Without a GPU the interpreter runs an H100's tiles, for two steps.
"""

import copy
import os
from pydoc_data.topics import topics

import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def main():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import mhc_compile as mhc
    from mhc_compile.kernels.triton import targets

    name, device, steps = "distilbert/distilgpt2", "cuda" if ON_GPU else "cpu", 20 if ON_GPU else 2
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device).eval()  # no dropout
    text = AutoTokenizer.from_pretrained(name)(
        " ".join(topics["execmodel"].split() + topics["types"].split())
    ).input_ids
    batches, losses = torch.tensor(text[: (steps + 1) * 272], device=device).view(-1, 2, 136), {}
    for kernels in "torch", "triton":
        model = mhc.transform(copy.deepcopy(plain), kernels=kernels)
        compiled, found = torch.compile(model, backend=mhc.backend(model)), losses.setdefault(kernels, [])
        optimizer = torch.optim.AdamW(mhc.param_groups(model, routing_lr=1e-2), lr=1e-4)
        with targets.assume(targets.TARGETS["sm_90"]):
            for step, ids in enumerate(batches):
                loss = compiled(ids, labels=ids, use_cache=False).loss
                found.append(loss.item())
                if step < steps:
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
        print(kernels, " ".join(f"{loss:.4f}" for loss in found), flush=True)
    torch.testing.assert_close(losses["triton"], losses["torch"], rtol=0.02, atol=0)


if __name__ == "__main__":
    main()
