"""Runs a sweep: draws its trials, trains them side by side, and decides which go on."""
