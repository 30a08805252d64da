"""The training loop and its parts. It runs in a process group that the launcher has initialised, or alone."""
