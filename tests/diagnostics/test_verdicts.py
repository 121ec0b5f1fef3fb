import math

import pytest

from mhc_compile.diagnostics import verdicts


def runs(variant, losses, lr=1.0, seconds=10.0, tokens=1000, spread=0.5):
    def point(time, loss):
        return {"seconds": time, "validation_loss": loss, "spread": spread, "composite_gain": 1.0}

    common = {"variant": variant, "lr": lr, "tokens": tokens, "parameters": 100}
    return [common | {"seed": i, "history": [point(0, 5.0), point(seconds, loss)]} for i, loss in enumerate(losses)]


PLAIN = runs("residual", [2.0, 3.0, 4.0])


def test_each_variant_is_taken_at_its_best_rate_and_paired_by_seed():
    worse = runs("mhc", [2.5, 3.5, 4.5], lr=2.0)
    _, row = verdicts.summaries(PLAIN + worse + runs("mhc", [1.9, 2.8, 3.7], seconds=20.0))
    assert row["lr"] == 1.0 and row["difference"] == pytest.approx(-0.2)
    assert row["uncertainty"] == pytest.approx(4.303 * 0.1 / 3**0.5, rel=1e-2)
    assert row["loss_at_equal_time"] == pytest.approx((5.0 + 2.8) / 2)


@pytest.mark.parametrize(
    ("own", "is_pretrained", "words"),
    [
        (runs("mhc", [1.9, 2.91, 3.89]), False, "a gain, at -0.100"),
        (runs("mhc", [2.1, 3.11, 4.09]), False, "a loss, at +0.100"),
        (runs("mhc", [1.9, 3.1, 3.9]), False, "noise"),
        (runs("mhc", [1.9, math.nan, 3.9]), False, "diverged"),
        (runs("mhc", [1.9]), False, "one seed"),
        (runs("mhc", [1.9, 2.9, 3.9], tokens=900), False, "too short"),
        (runs("mhc", [1.9, 2.91, 3.89], tokens=9), True, "a gain"),
        (runs("mhc", [1.9, 3.1, 3.9], spread=1e-4), True, "too short"),
    ],
)
def test_the_sentence(own, is_pretrained, words):
    plain, row = verdicts.summaries(PLAIN + own)
    assert words in verdicts.verdict(row, plain, is_pretrained)
