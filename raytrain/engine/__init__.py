"""The training loop and its parts. It needs an initialised torch.distributed group, or none."""
