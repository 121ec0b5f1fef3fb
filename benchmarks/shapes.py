"""What the benchmarks run: (tokens, width) pairs, and the forms beside the default one."""

import torch

TUNED = [(8192, 4096), (16384, 1024), (4096, 7168)]
UNTUNED = [(16001, 768), (8191, 2560), (6007, 5120)]
CPU_TUNED = [(1024, 512)]
CPU_UNTUNED = [(127, 100), (1024, 64), (700, 320), (2047, 1280)]

FORMS = [{}, {"streams": 2}, {"streams": 8}, {"norm": "layer"}, {"variant": "single-pass"}, {"mix_top_k": 2}]
GPU_FORMS = [{"dtype": torch.float16}, {"dtype": torch.float32}]
