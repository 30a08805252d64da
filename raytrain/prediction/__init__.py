"""Runs a trained model over many inputs, and writes a row for each."""
