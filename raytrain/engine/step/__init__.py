"""One update: a batch's slices, their losses, and the optimizer's step."""
