"""Sends a run's journal to the terminal, MLflow and TensorBoard. Nothing here can slow a step."""
