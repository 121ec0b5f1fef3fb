"""The source rewrite: `syntax` finds the code, `sites` and `trunk` choose edits, `install` makes them run."""
