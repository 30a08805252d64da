"""A regular package, so that one named `tests` in site-packages, as torch-fidelity ships, does not hide it."""
