"""The kernels. Each form has a template, and a module that says when it applies, its tile and its launch."""
