"""The source rewrite: `syntax` finds the code, `sites` and `trunk` choose edits, `attach` puts them in the model."""
