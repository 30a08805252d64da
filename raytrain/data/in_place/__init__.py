"""Samples that stay in their own files. They are counted once, and then read by position."""
