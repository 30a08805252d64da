"""Makes a Python process take this machine for one with GPUs. `tests/support/gpus.py` gives the variables.

PRETEND_RAY_FINDS, as in "1:M2", is the count and type that Ray detects. PRETEND_USABLE_GPUS is the count that raytrain
takes torch to have. Workers that are placed on such GPUs still compute on the CPU, and exchange over gloo.
"""

import importlib.machinery
import os
import sys


def ray_finds(module):
    count, kind = os.environ["PRETEND_RAY_FINDS"].split(":")
    manager = module.NvidiaGPUAcceleratorManager
    manager.get_current_node_num_accelerators = staticmethod(lambda: int(count))
    manager.get_current_node_accelerator_type = staticmethod(lambda: kind)


def torch_has(module):
    module.usable_gpus = lambda: int(os.environ["PRETEND_USABLE_GPUS"])
    module.cuda_problem = lambda: None


def over_gloo(module):
    module.WorkerResources.backend = "gloo"


def on_the_cpu(module):
    module.get_device = lambda: module.torch.device("cpu")


def with_defaults(module):
    """Ray's wheel lacks the file of defaults for the provider that starts nodes on this machine."""
    module._DEFAULT_CONFIGS["fake_multinode"] = lambda: os.environ["PRETEND_AUTOSCALER_DEFAULTS"]


class Patcher:
    """Changes each of some modules as soon as it has been imported."""

    def __init__(self, patches):
        self.patches = patches

    def find_spec(self, name, path, target=None):
        if name not in self.patches:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self.patches[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


def install():
    patches = {}
    if "PRETEND_AUTOSCALER_DEFAULTS" in os.environ:
        patches["ray.autoscaler._private.providers"] = with_defaults
    if "PRETEND_RAY_FINDS" in os.environ:
        patches["ray._private.accelerators.nvidia_gpu"] = ray_finds
    if "PRETEND_USABLE_GPUS" in os.environ:
        patches["raytrain.launch.machine"] = torch_has
        patches["raytrain.launch.on_ray.nodes"] = over_gloo
        patches["ray.train.torch"] = on_the_cpu
        for name in [name for name in sys.modules if name.startswith("raytrain.launch")]:
            del sys.modules[name]  # A warm process has imported them without the patches.
    if patches:
        sys.meta_path.insert(0, Patcher(patches))
