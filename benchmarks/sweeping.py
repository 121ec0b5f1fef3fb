"""What the sweeps over libraries of models share."""

import copy
import warnings
from collections import Counter

import torch

import mhc_compile as mhc


@torch.no_grad()
def outcome(model, example_inputs, run, fewest_sites=1):
    """A conversion counts if `transform` accepts it, with all its checks, and `run` then gives the original's results.

    `run` takes other inputs and flags than the conversion saw. It is tried in eval mode and in train mode.
    """
    plain = copy.deepcopy(model)
    try:
        report = mhc.report(mhc.transform(model, example_inputs))
    except mhc.AlreadyConverted:
        return "has mHC already", ""
    except mhc.UnsupportedModel as error:
        return "refused", str(error)
    for training in False, True:
        try:
            before = run(plain.train(training))
        except Exception:
            if not training:
                raise
            break
        try:
            after = run(model.train(training))
        except mhc.UnsupportedModel as error:
            return f"refused in {'train' if training else 'eval'} mode", str(error)
        pairs = zip(after, before, strict=True)
        if not all(a.shape == b.shape and (a - b).norm() <= 1e-3 * b.norm() for a, b in pairs):
            return "WRONG", f"training={training}"
    detail = f"{len(report.sites)} sites in {len({site.stack for site in report.sites})} stacks"
    return "converted" if len(report.sites) >= fewest_sites else "WRONG", detail


def sweep(library, names, attempt):
    """`attempt` gives an outcome, or None for a model that does not run. Returns how many are wrong or crash."""
    warnings.simplefilter("ignore")
    counts = Counter()
    for name in names:
        torch.manual_seed(0)
        try:
            result, detail = attempt(name) or ("does not run at a tiny size", "")
        except Exception as error:
            result, detail = "CRASHED", f"{type(error).__name__}: {error}"
        counts[result] += 1
        print(f"{name:45} {result:16} {detail}", flush=True)
    print(f"{library}:", ", ".join(f"{count} {result}" for result, count in counts.items()))
    return counts["WRONG"] + counts["CRASHED"]
