"""The `mhc-compile` command."""
