"""Training on a Ray cluster. The driver decides when workers start and how many; Ray Train starts them."""
