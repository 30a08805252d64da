"""Tokenizers, which turn text into token ids and back. There is one file for each kind."""
