"""A user's own map-style Dataset. Its prepared data is an index, whose rows are shuffled and drawn like any others."""
