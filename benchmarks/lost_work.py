"""The training time that a killed worker costs with the default settings, and the share of time that the saves take.

    python benchmarks/lost_work.py ptb-small data.train=ptb.train.txt data.valid=ptb.valid.txt data.test=ptb.test.txt

It kills a worker at seeded moments, and reads from the journal how long before each kill the run had been at the step
that it resumed from. `--saves` instead trains in this process, and times the saves. Keep the machine idle.
"""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np

import raytrain
from raytrain.engine.checkpoint.pacing import Pacer
from tests.support.cluster import titled
from tests.support.runs import entries
from tests.support.servers import BIN, process_tree, running, wait_for


def kill_workers(settings: list[str], run: Path, kills: int) -> None:
    def logged(attempt: int) -> list:
        if not (run / "run.json").exists():
            return []
        return [entry for entry in entries(str(run)) if entry.attempt == attempt]

    moments = random.Random(0)
    command = ["env", "-C", os.getcwd(), BIN / "raytrain", "train", *settings, "log.every_steps=2"]
    lost = []
    with running(command, run.with_name("log")) as driver:
        for attempt in range(1, kills + 1):
            wait_for(lambda attempt=attempt: logged(attempt), "the first step", pause=1)
            time.sleep(moments.uniform(20, 35))
            titled("ray::RayTrainWorker", process_tree(driver.pid))[-1].kill()
            killed = time.time()
            resumed = wait_for(lambda attempt=attempt: logged(attempt + 1), "the next attempt", pause=1)[0]
            steps = [entry for entry in logged(attempt) if entry.kind in ("started", "metrics")]
            reached = np.interp(resumed.step, [entry.step for entry in steps], [entry.time for entry in steps])
            lost.append(killed - reached)
            print(f"Lost {lost[-1]:.1f} s of training, and resumed after {resumed.time - killed:.1f} s.", flush=True)
    print(f"Lost a mean of {statistics.mean(lost):.1f} s, and at most {max(lost):.1f} s, in {kills} kills.")


def time_saves(settings: list[str], seconds: float) -> None:
    """A save costs the step's pause, and the processor time of the thread that writes it."""
    saves = []
    observe = Pacer.observe

    def record(pacer, pause, write):
        saves.append((time.monotonic(), pause + write.processor_seconds))
        observe(pacer, pause, write)

    Pacer.observe = record
    raytrain.train(*settings, "cluster.launcher=local", f"train.max_seconds={seconds}", quiet=True)
    times, costs = zip(*saves, strict=True)
    intervals = [after - before for before, after in itertools.pairwise(times)]
    share = sum(costs[1:]) / sum(intervals)
    print(f"{len(saves)} saves, {min(intervals):.1f} to {max(intervals):.1f} s apart, took {share:.2%} of the time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="+", help="a config, and overrides")
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--saves", type=float, metavar="SECONDS")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        settings = [*options.settings, f"run.dir={run}", f"data.dir={scratch}/data", "tracking.uri=none"]
        if options.saves:
            time_saves(settings, options.saves)
        else:
            kill_workers(settings, run, options.kills)


if __name__ == "__main__":
    main()
