"""Takes one pretrained model through other libraries: `python -m benchmarks.ecosystem FOLDER [step ...]`.

It needs trl, lm-eval, sentence-transformers, onnxscript and onnxruntime. `serve` needs vLLM, which may be in an
environment of its own: name its `vllm` command in VLLM. Every step after `tune` starts from the folder alone.
"""

import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [(f"What is {a} plus {b}?", f"{a} plus {b} is {a + b}.") for a in range(2, 6) for b in range(3, 7)]
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Four streams are"]
SHORT = {"per_device_train_batch_size": 2, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}


def _load(folder: Path) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def _pairs() -> object:
    from datasets import Dataset

    return Dataset.from_list([{"prompt": ask, "chosen": f" {say}", "rejected": " No idea."} for ask, say in FACTS])


def tune(folder: Path) -> str:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    import mhc_compile as mhc

    model = mhc.transform(transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
    optimizer = torch.optim.AdamW(mhc.param_groups(model, routing_lr=3e-2), lr=2e-5)  # so that the routing shows
    data = Dataset.from_list([{"text": f"{ask} {say}"} for ask, say in FACTS])
    trainer = SFTTrainer(
        model, SFTConfig(folder, max_steps=6, **SHORT), train_dataset=data, optimizers=(optimizer, None)
    )
    loss = trainer.train().training_loss
    trainer.save_model(folder)
    return f"mean loss {loss:.2f}"


def dpo(folder: Path) -> str:
    from trl import DPOConfig, DPOTrainer

    import mhc_compile as mhc

    settings = DPOConfig(folder.with_name("dpo"), max_steps=2, logging_steps=1, trust_remote_code=True, **SHORT)
    trainer = DPOTrainer(str(folder), args=settings, train_dataset=_pairs())
    trainer.train()
    first = trainer.state.log_history[0]["loss"]
    assert len(mhc.report(trainer.ref_model).sites) == 60 and abs(first - 0.6931) < 2e-3, first
    return f"the first loss is {first:.4f}, ln 2, so the reference has the routing"


def reward(folder: Path) -> str:
    from trl import RewardConfig, RewardTrainer

    import mhc_compile as mhc

    settings = RewardConfig(folder.with_name("reward"), max_steps=2, trust_remote_code=True, **SHORT)
    trainer = RewardTrainer(str(folder), args=settings, train_dataset=_pairs())
    trainer.train()
    trainer.save_model()
    again = mhc.from_pretrained(settings.output_dir)
    return f"{type(again).__name__} with {len(mhc.report(again).sites)} sites"


def evaluate(folder: Path) -> str:
    tasks = folder.with_name("tasks")
    tasks.mkdir(exist_ok=True)
    (tasks / "sums.jsonl").write_text("\n".join(json.dumps({"ask": ask, "say": say}) for ask, say in FACTS[:4]))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tasks / "sums.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{ask}}",
        "doc_to_target": " {{say}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (tasks / "sums.yaml").write_text(json.dumps(task))
    arguments = f"pretrained={folder},trust_remote_code=True,dtype=float32"
    command = [
        "--model",
        "hf",
        "--model_args",
        arguments,
        "--tasks",
        "sums",
        "--include_path",
        tasks,
        "--device",
        "cpu",
    ]
    subprocess.run([sys.executable, "-m", "lm_eval", *command, "--output_path", tasks / "results"], check=True)
    got = json.loads(max(tasks.rglob("results_*.json")).read_bytes())["results"]["sums"]["perplexity,none"]
    (model, tokenizer), losses = _load(folder), []
    for ask, say in FACTS[:4]:
        ids, start = tokenizer(f"{ask} {say}", return_tensors="pt").input_ids, len(tokenizer(ask).input_ids)
        losses.append(
            torch.nn.functional.cross_entropy(model(ids).logits[0, start - 1 : -1], ids[0, start:], reduction="sum")
        )
    want = torch.stack(losses).mean().exp().item()
    assert abs(got / want - 1) < 1e-3, (got, want)
    return f"perplexity {got:.3f}, and {want:.3f} computed here"


def embed(folder: Path) -> str:
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(str(folder), trust_remote_code=True)
    got = encoder.encode(PROMPTS[0], convert_to_tensor=True)
    states = _load(folder)[0].model(encoder.preprocess(PROMPTS[:1])["input_ids"]).last_hidden_state[0]
    errors = {name: (got - x).abs().max().item() for name, x in {"last": states[-1], "mean": states.mean(0)}.items()}
    pooling = min(errors, key=errors.__getitem__)
    assert errors[pooling] < 1e-3, errors
    return f"{pooling} hidden state, within {errors[pooling]:.0e}"


def _greedy(model: transformers.PreTrainedModel, tokenizer: transformers.PreTrainedTokenizerBase) -> list[str]:
    batches = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    outputs = [model.generate(**b, max_new_tokens=16, do_sample=False)[0, b.input_ids.shape[1] :] for b in batches]
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)


def _complete(server: subprocess.Popen[bytes], port: int) -> list[str]:
    body = json.dumps({"prompt": PROMPTS, "max_tokens": 16, "temperature": 0}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
    )
    while server.poll() is None:
        try:
            return [choice["text"] for choice in json.load(urllib.request.urlopen(request))["choices"]]
        except urllib.error.HTTPError:
            raise
        except OSError:
            time.sleep(1)
    raise RuntimeError("The server has stopped.")


def serve(folder: Path, port: int = 8765) -> str:
    want = _greedy(*_load(folder))
    command = [os.environ.get("VLLM", "vllm"), "serve", str(folder), "--trust-remote-code", "--dtype", "float32"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--max-model-len", "256"]
    for flags in ["--enforce-eager"], []:
        with subprocess.Popen([*command, *flags]) as server:
            try:
                got = _complete(server, port)
            finally:
                server.terminate()
        assert got == want, (flags, got, want)
    return "eager and compiled, the greedy tokens are transformers'"


def export(folder: Path) -> str:
    import onnxruntime

    model, _ = _load(folder)
    inputs, target = {"input_ids": torch.randint(1000, (2, 8)), "use_cache": False}, folder.with_name("model.onnx")
    shapes = {"input_ids": {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}, "use_cache": None}
    torch.onnx.export(model, (), target, kwargs=inputs, dynamic_shapes=shapes)
    ids = torch.randint(1000, (3, 21))
    got = onnxruntime.InferenceSession(target).run(None, {"input_ids": ids.numpy()})[0]
    error = (torch.from_numpy(got) - model(ids).logits).abs().max().item()
    assert error < 1e-2, error
    return f"onnxruntime's logits are within {error:.0e} at another batch size and length"


STEPS = {step.__name__: step for step in (tune, dpo, reward, evaluate, embed, serve, export)}

if __name__ == "__main__":
    root, *names = sys.argv[1:]
    if len(names) == 1:
        print(f"RESULT {names[0]}: {STEPS[names[0]](Path(root, 'tuned').resolve())}")
    else:  # a process each, so that none finds the classes registered
        for name in names or STEPS:
            subprocess.run([sys.executable, "-m", "benchmarks.ecosystem", root, name], check=True)
