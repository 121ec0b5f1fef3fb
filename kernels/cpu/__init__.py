"""Generates a site's kernels for the CPU, through llvmlite. No C compiler is needed."""
