"""Starts a new run from existing weights. The driver does this once, and workers get only the result."""
