"""What users stored with format 2 still opens. `format2/` holds models of `format1/`, saved again."""

from pathlib import Path

import pytest
import transformers

import mhc_compile as mhc
from tests.stored.test_format1 import IDS, check


@pytest.mark.parametrize(
    ("name", "auto"), [("llama-mhc", "AutoModelForCausalLM"), ("t5-static", "AutoModelForSeq2SeqLM")]
)
def test_transformers_folders(name, auto):
    folder = Path(__file__).parent / "format2" / name
    for model in (
        mhc.from_pretrained(folder),
        getattr(transformers, auto).from_pretrained(folder, trust_remote_code=True),
    ):
        check(name, model(IDS, **({"decoder_input_ids": IDS} if "t5" in name else {})))
