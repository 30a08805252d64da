"""Rows with named values, from JSON Lines, CSV, Parquet, Arrow and `.npz`. Text and tables both come through here."""
