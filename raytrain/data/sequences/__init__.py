"""Rows that are texts of any length, each tokenized on its own: chats, preferences, and texts with labels."""
