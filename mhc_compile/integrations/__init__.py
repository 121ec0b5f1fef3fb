"""Other libraries and their formats, a file or two for each."""
