"""The driver: checks before step 1, and the ways to start workers."""
