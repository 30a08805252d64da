"""Users' files to shards, and shards to batches."""
