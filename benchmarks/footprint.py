"""How soon the quick commands answer, and whether memory grows over 20,000 steps: python benchmarks/footprint.py"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

import raytrain

COMMAND = [sys.executable, "-m", "raytrain"]
STEPS = 20_000
MARKS = (2_000, 10_000, 19_000)
SMALL = ["model.hidden=16", "model.layers=1", "task.window=8", "train.batch_size=4", "train.micro_batch_size=2"]
SMALL += [f"train.steps={STEPS}", "eval.every_steps=500", "eval.max_batches=2", "checkpoint.every_steps=500"]


def megabytes(process: psutil.Process) -> float:
    return (process.memory_info().rss - process.memory_info().shared) / 1e6


def report_memory() -> None:
    marks = list(MARKS)
    with psutil.Popen([*COMMAND, "train", "demo", *SMALL], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while marks and job.poll() is None:
            time.sleep(1)
            with contextlib.suppress(raytrain.InputError, psutil.NoSuchProcess):
                step = raytrain.status("runs/demo").step
                if step >= marks[0]:
                    family = job.children(recursive=True)
                    workers = [f"{megabytes(child):.0f}" for child in family if "RayTrainWorker" in child.name()]
                    print(f"Step {step:,}: workers {' and '.join(workers)} MB, driver {megabytes(job):.0f} MB", end="")
                    print(f", all processes {sum(map(megabytes, [job, *family])):.0f} MB", flush=True)
                    del marks[0]
    assert raytrain.status("runs/demo").step == STEPS


def report_latencies() -> None:
    for arguments in (["--help"], ["train", "demo", "model.hiden=1"], ["status", "runs/demo"]):
        seconds = []
        for _ in range(7):
            start = time.perf_counter()
            subprocess.run([*COMMAND, *arguments], capture_output=True)
            seconds.append(time.perf_counter() - start)
        print(f"{' '.join(arguments)}: {statistics.median(seconds):.2f} s, and at most {max(seconds):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        report_memory()
        report_latencies()
