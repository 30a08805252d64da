"""YAML and overrides to checked settings."""
