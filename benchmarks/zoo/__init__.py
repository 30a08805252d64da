"""Other libraries' architectures, shrunk, and trained both by raytrain and by a plain loop."""
