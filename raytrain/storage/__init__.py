"""Files on a disk or behind any fsspec URL."""
