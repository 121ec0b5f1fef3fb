"""What the backend fuses: boundaries in `fuse`, and the norms that `norms` recognises."""
