"""Maps a position in the run to the rows of its batch."""
