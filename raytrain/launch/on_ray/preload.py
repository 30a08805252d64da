"""What each process of a private Ray imports while it waits to become the controller or a worker."""

import os

from raytrain.collector import collector_paused
from raytrain.launch.on_ray.coordinator import COORDINATOR_VARIABLE
from raytrain.launch.on_ray.internals import leave_sigterm_to_the_driver

leave_sigterm_to_the_driver()
if COORDINATOR_VARIABLE not in os.environ:
    with collector_paused():
        import raytrain.launch.on_ray.ray_train.controller  # noqa: F401
