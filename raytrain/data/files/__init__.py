"""Finds, downloads, unpacks and decodes users' files."""
