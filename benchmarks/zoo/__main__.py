"""Trains other libraries' architectures, and requires a plain loop's results and an exact resume of each.

    .tools/vision/bin/python -m benchmarks.zoo
    python -m benchmarks.zoo --only diffusers transformers/mixtral

A case's losses and final weights on one worker must be those of the loop in plain.py, to rounding. Killed on two
workers and resumed on three (see --workers), it must end with the same bits. `make test-vision` makes the environment
that has torchvision and timm.
"""

import argparse
import contextlib
import gc
import importlib
import os
import sys
import tempfile
import textwrap
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import torch

from benchmarks.zoo.case import LIBRARIES, Case, cases_of
from benchmarks.zoo.comparison import LOSS_TOLERANCE, WEIGHT_TOLERANCE, compare, logged_losses
from benchmarks.zoo.processes import Failure, forked
from benchmarks.zoo.runs import config_of, row_order, train_killed_and_resized, train_unbroken
from raytrain.collector import collector_paused
from raytrain.config.loading import load_config
from tests.support.runs import warnings

_ROW = "{:<14}{:<28}{:>10}{:>11}{:>11}  {:<10}{}"
_IMPORTED_BY_A_RUN = [
    "fsspec",
    "pandas",
    "torch._dynamo",
    "raytrain.api.training",
    "raytrain.engine.worker",
    "raytrain.launch.driver",
    "raytrain.warm_start.initialization",
]


def select(names: list[str], parser: argparse.ArgumentParser) -> list[Case]:
    chosen = []
    for name in names:
        library, _, architecture = name.partition("/")
        if library not in LIBRARIES:
            parser.error(f"{library} is not one of {', '.join(LIBRARIES)}.")
        try:
            cases = cases_of(library)
        except ModuleNotFoundError as error:
            parser.error(f"{error.name} is not installed. Install it, or leave {library} out with --only.")
        matches = [case for case in cases if architecture in ("", case.name)]
        if not matches:
            parser.error(f"{library} has no {architecture}. It has {', '.join(case.name for case in cases)}.")
        chosen += [case for case in matches if case not in chosen]
    return chosen


def import_once(cases: list[Case]) -> None:
    """Imports what every fork would otherwise import for itself. The libraries import a model when it is built."""
    for name in _IMPORTED_BY_A_RUN:
        importlib.import_module(name)
    for case in cases:
        case.task(case.model())
    load_config(config_of(cases[0], "unused"), ())  # This builds the settings' validators.


def passes(case: Case, batches: list[list[int]], workers: list[int]) -> bool:
    """Runs one case, and prints its row."""
    try:
        unbroken = train_unbroken(case, f"{case.name}/unbroken")
        found = forked(partial(compare, case, batches, unbroken.run))
        resumed = train_killed_and_resized(case, f"{case.name}/resized", *workers)
    except Failure as failure:
        print(_ROW.format(case.library, case.name, "", "", "", "", "MISS"))
        print(textwrap.indent(str(failure), "    "))
        return False
    one_hash = resumed.weights_sha256 == unbroken.weights_sha256
    same_curves = logged_losses(resumed.run) == logged_losses(unbroken.run)
    passed = found.are_rounding and one_hash and same_curves
    measures = [f"{found.parameters:,}", f"{found.loss:.0e}", f"{found.weights:.0e}", "yes" if one_hash else "no"]
    print(_ROW.format(case.library, case.name, *measures, "ok" if passed else "MISS"))
    if not found.are_rounding:
        print(f"    The largest differences are in {found.worst_loss} and in {found.worst_tensor}.")
    if not same_curves:
        print("    The resumed run's losses are not the unbroken run's.")
    for warning in dict.fromkeys(warnings(resumed.run).splitlines()):
        print(f"    Warning: {warning}")
    return passed


def notices_a_mistake(case: Case, batches: list[list[int]]) -> bool:
    """The control: a case that has passed must miss against a plain loop that lacks weight decay."""
    mistaken = replace(case, optimizer=case.optimizer | {"weight_decay": 0})
    found = forked(partial(compare, mistaken, batches, f"{case.name}/unbroken"))
    verdict = "The comparison DOES NOT NOTICE" if found.are_rounding else "The comparison notices"
    print(f"{verdict} a plain loop without weight decay: {case.name} is {found.loss:.0e} and {found.weights:.0e} off.")
    return not found.are_rounding


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.zoo", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", default=LIBRARIES, metavar="LIBRARY[/ARCHITECTURE]")
    parser.add_argument(
        "--workers", nargs=2, type=int, choices=range(1, 9), default=[2, 3], metavar=("KILLED", "RESUMED")
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Each fork would repeat its advice on faster kernels.
    with collector_paused():
        cases = select(options.only, parser)
        import_once(cases)
    gc.freeze()  # A fork's collector would copy every page that it scans.
    sys.stdout.reconfigure(line_buffering=True)
    libraries = dict.fromkeys(["torch", *(case.library for case in cases)])
    print(", ".join(f"{library} {version(library)}" for library in libraries))
    print(f"The tolerances are {LOSS_TOLERANCE:.0e} of a loss, and {WEIGHT_TOLERANCE:.0e} of how far a tensor moves.\n")
    print(_ROW.format("Library", "Architecture", "Parameters", "Losses", "Weights", "One hash", ""))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        batches = row_order()
        passed = [case for case in cases if passes(case, batches, options.workers)]
        print(f"\n{len(passed)} of {len(cases)} match the plain loop and resume to one hash.")
        is_sensitive = bool(passed) and notices_a_mistake(passed[0], batches)
    return 0 if is_sensitive and len(passed) == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
