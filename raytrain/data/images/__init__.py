"""Prepares labelled images as shards, from the formats that they are published in."""
