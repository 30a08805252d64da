"""The run folder: attempts, checkpoints, pointers and the journal."""
