"""Readers of records, which are rows with named values, from JSON Lines, CSV, Parquet, Arrow and `.npz`."""
