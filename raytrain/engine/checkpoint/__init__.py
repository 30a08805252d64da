"""The training state to files, and back."""
