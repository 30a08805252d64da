"""Prepared data: Arrow shards, and the store that holds them."""
