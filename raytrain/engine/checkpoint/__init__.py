"""Converts the training state to a checkpoint's files, and back."""
