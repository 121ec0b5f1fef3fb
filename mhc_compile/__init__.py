from pathlib import Path

_root = Path(__file__).parent.parent
if not (Path(__file__).parent / "passes").is_dir():  # a checkout keeps the subpackages at its top level
    __path__.append(str(_root))
