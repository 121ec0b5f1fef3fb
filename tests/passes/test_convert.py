import mhc_compile as mhc
from tests.helpers import build


def test_the_dump_has_the_graph_the_plan_and_the_edits_after_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("MHC_COMPILE_DUMP", str(tmp_path))
    mhc.transform(build("toy"))
    assert "= layer_norm(" in (tmp_path / "01-capture_run.graph").read_text()
    assert "stack 0, layer 1" in next(tmp_path.glob("*detect_sites.plan")).read_text()
    assert "+        x, skip = self.attn_mhc(x)" in next(tmp_path.glob("*plan_edits.diff")).read_text()
    assert "= blocks.0.attn_mhc(" in next(tmp_path.glob("*rewrite_graphs.graph")).read_text()
