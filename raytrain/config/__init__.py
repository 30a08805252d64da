"""Turns YAML files and overrides into checked settings."""
