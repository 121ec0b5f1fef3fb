"""The connections. Each file here defines one subclass of `Variant`, and is found by being here."""

from importlib import import_module
from pkgutil import iter_modules

from mhc_compile.kernels.variants.base import VARIANTS, Variant

__all__ = ["VARIANTS", "Variant"]

for _name in ["mhc", *(module.name for module in iter_modules(__path__))]:  # the default first
    import_module(f"{__name__}.{_name}")
