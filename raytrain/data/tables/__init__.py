"""Columns of numbers and names, to shards of tensors."""
