"""The compiler. `convert` lists its passes in order, and `backend` is what runs under `torch.compile`."""
