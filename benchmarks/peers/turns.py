"""Lets several training processes share one device, and be timed one after another."""

import os
import sys
import time

import torch


class Turns:
    """Pauses a warmed-up training loop until a line arrives on stdin, and then times some steps.

    It answers each turn with `seconds S` for one step. A line with a path has the turn's kernels listed in that file.
    """

    def __init__(self, job):
        self.job = job
        self.start = time.perf_counter()
        self.profile = None

    def before_step(self, done):
        timed = done - self.job["warm_up"]
        if timed < 0 or timed % self.job["turn"]:
            return
        if self.job["device"] == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self.start
        if self.profile:
            self._list_kernels()
        print("seconds", seconds / self.job["turn"], flush=True)
        line = sys.stdin.readline()
        if not line:
            os._exit(0)
        self.path = line.strip()
        if self.path:
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self.profile.start()
        self.start = time.perf_counter()

    def _list_kernels(self):
        self.profile.stop()
        steps = self.job["turn"]
        kernels = [
            (each.device_time_total / steps, each.count / steps, each.key) for each in self.profile.key_averages()
        ]
        kernels = sorted((kernel for kernel in kernels if kernel[0]), reverse=True)
        total = sum(kernel[0] for kernel in kernels), sum(kernel[1] for kernel in kernels), self.job["name"]
        with open(self.path, "a") as file:
            for microseconds, calls, name in [total, *kernels]:
                print(f"{microseconds:10.1f} µs {calls:7.1f} calls  {name[:200]}", file=file)
        self.profile = None
