"""The Triton engine: `forms/` has the kernels, `plan` lays out a step's launches, and `launch` runs them."""
