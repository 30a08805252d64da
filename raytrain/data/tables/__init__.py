"""Prepares columns of numbers and names as shards of tensors."""
