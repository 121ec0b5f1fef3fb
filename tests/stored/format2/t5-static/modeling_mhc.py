"""This model has Manifold-Constrained Hyper-Connections. The package mhc-compile supplies its classes."""

import mhc_compile

__getattr__ = mhc_compile.transformers_classes(globals())
