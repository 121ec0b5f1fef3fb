"""Which adds are sites: `candidates` knows their idioms, `chains` links them, `plan` completes the stacks."""
