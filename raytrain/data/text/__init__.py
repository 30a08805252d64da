"""Prepares plain text and records of text as shards of tokens."""
