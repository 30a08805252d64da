"""Prepares users' files as shards, and reads shards as batches."""
