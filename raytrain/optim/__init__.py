"""Optimizers, schedules, clipping, averaging and freezing."""
