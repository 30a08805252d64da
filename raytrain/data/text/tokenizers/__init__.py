"""Text to token ids and back. One file for each kind."""
