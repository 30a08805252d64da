"""The first of raytrain that a new worker loads, and so the place where it imports torch."""

from raytrain.collector import collector_paused

with collector_paused():
    import ray.train.torch


class Backend(ray.train.torch.TorchConfig):
    pass
