"""Starting a new run from weights that exist. The driver does this once, and workers get only the result."""
