"""Lets `save_pretrained` write a draft, and takes it over so that the folder holds a whole model throughout."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DRAFT = ".mhc-draft"


def _shards(index: Path) -> set[str]:
    return set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else set()


def _take_over(draft: Path, folder: Path, variant: str | None) -> None:
    """One rename makes the new weights current: that of their only file, or of their index."""
    tag = f".{variant}" if variant else ""
    single, index = f"model{tag}.safetensors", f"model.safetensors.index{tag}.json"
    old, new = {path.name for path in folder.glob(f"model{tag}*-of-*.safetensors")}, _shards(draft / index)
    old = {name for name in old if name.removeprefix(f"model{tag}").startswith("-")}
    names = {name: name for name in new}
    if old & new and (folder / index).exists() and _shards(folder / index) & new:  # the old shards stay until then
        names = {name: name.replace(f"model{tag}-", f"model{tag}-b-", 1) for name in new}
        content = json.loads((draft / index).read_bytes())
        content["weight_map"] = {key: names[name] for key, name in content["weight_map"].items()}
        (draft / index).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    last = [name for name in ("config.json", index, single) if (draft / name).exists()]
    for name in [*sorted({path.name for path in draft.iterdir()} - set(last)), *last]:
        (draft / name).replace(folder / names.get(name, name))
    for name in [single if new else index, *(old - set(names.values()))]:
        (folder / name).unlink(missing_ok=True)


@contextmanager
def staged(folder: Path, variant: str | None) -> Iterator[Path]:
    draft = folder / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)  # a save that was killed has left it
    draft.mkdir(parents=True)
    try:
        yield draft
    except BaseException:
        if (draft / "README.md").exists():  # the model card follows the weights, so only the upload has failed
            _take_over(draft, folder, variant)
        raise
    else:
        _take_over(draft, folder, variant)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
