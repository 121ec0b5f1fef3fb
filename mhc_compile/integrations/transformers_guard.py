"""A plain config, passed beside an mHC folder, hides the folder's marks. The unread routing still gives it away."""

from collections.abc import Iterable
from typing import Any

from mhc_compile.runtime import private_transformers
from mhc_compile.runtime.errors import CheckpointMismatch
from mhc_compile.runtime.record import STREAMS, records


def _refuse_unread_routing(model: Any, keys: Iterable[str]) -> None:
    if any(STREAMS in key for key in keys) and not records(model):
        from mhc_compile.integrations.transformers_config import loading

        if loading.get() is None:
            raise CheckpointMismatch(
                f"A plain {type(model).__name__} would drop this checkpoint's routing. "
                "Load it with mhc_compile.from_pretrained(path, config=config)."
            )


def install() -> None:
    private_transformers.on_unexpected_keys(_refuse_unread_routing)
