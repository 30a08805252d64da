"""The driver: its checks before step 1, and the launchers that start its workers."""
