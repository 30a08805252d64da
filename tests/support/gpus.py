"""GPUs that are only declared. Ray places workers on them as on real ones."""

import os

from tests.support.runs import ROOT


def pretending(usable=None, ray_finds=None):
    """The variables of a process that takes torch to have `usable` GPUs, and whose Ray detects "COUNT:TYPE"."""
    variables = {"PYTHONPATH": f"{ROOT / 'tests/support/pretend'}{os.pathsep}{ROOT}"}
    if usable is not None:
        variables["PRETEND_USABLE_GPUS"] = str(usable)
    if ray_finds is not None:
        variables["PRETEND_RAY_FINDS"] = ray_finds
    return variables
