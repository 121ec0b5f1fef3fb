"""Writing results: atomically, and never over something that this command did not write."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mhc_compile.cli.loading import UserError

_SEAL = b"# Written by mhc-compile, which replaces this file only while it is unedited: "


def _digest(body: bytes) -> bytes:
    return hashlib.sha256(body.replace(b"\r\n", b"\n").rstrip()).hexdigest()[:8].encode()


def check_replaceable(path: Path) -> None:
    if not os.path.lexists(path):
        return
    body, seal, digest = path.read_bytes().rpartition(_SEAL) if path.is_file() else (b"", b"", b"")
    if not seal or digest.strip() != _digest(body):
        why = "has been edited since it was written" if seal else "was not written by mhc-compile"
        raise UserError(f"{path} exists and {why}. Move it, or name another path with -o.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write a file or folder, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mhc-") as folder:
        draft = Path(folder) / path.name
        yield draft
        draft.replace(path)


def write_source(path: Path, text: str, encoding: str, newline: str) -> None:
    check_replaceable(path)
    ends_with_block = re.search(r"^[ \t]+\S.*\s*\Z", text, re.MULTILINE)
    body = (text.rstrip("\n") + "\n\n" + "\n" * bool(ends_with_block)).replace("\n", newline).encode(encoding)
    with staged(path) as draft:
        draft.write_bytes(body + _SEAL + _digest(body) + newline.encode())
