"""Follows a run's journal to the terminal and to MLflow. Nothing here can slow a step."""
