"""Text, from the files that people have, to token shards."""
