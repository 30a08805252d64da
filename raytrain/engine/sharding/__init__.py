"""Shards a model across the ranks, for `train.shard_model`."""
