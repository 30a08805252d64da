"""Labelled images, from the formats that they are published in, to shards."""
