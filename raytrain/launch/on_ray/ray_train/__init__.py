"""Subclasses of Ray Train's internal classes. Importing any of them takes seconds."""
