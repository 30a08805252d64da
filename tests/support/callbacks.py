"""Callbacks for tests."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import torch

import raytrain
from raytrain.runs.folder import RunFolder


def callback(name, **args):
    return {f"train.callbacks.{name}": {"kind": f"{__name__}:{name}", "args": args}}


def calls():
    return [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]


class Noting(raytrain.Callback):
    """Notes each call, and draws random numbers, which must not reach training."""

    def note(self, hook, event, **more):
        torch.rand(3), random.random()
        with open("calls.jsonl", "a") as file:
            print(json.dumps({"hook": hook, "step": event.step, "metrics": event.metrics, **more}), file=file)

    def on_metrics(self, event):
        self.note("metrics", event)

    def on_evaluation(self, event):
        self.note("evaluation", event, split=event.split)

    def on_save(self, event):
        self.note("save", event, is_stored=Path(event.checkpoint, "manifest.json").exists())


class Ending(raytrain.Callback):
    """Makes a request at the `after`-th call of one hook, which it must remember across a restart."""

    def __init__(self, hook, request, after):
        self.hook = hook
        self.request = request
        self.after = after
        self.count = 0

    def called(self, hook, event):
        if hook == self.hook:
            self.count += 1
            if self.count == self.after:
                getattr(event, self.request)()

    def on_metrics(self, event):
        self.called("metrics", event)

    def on_evaluation(self, event):
        self.called("evaluation", event)

    def on_save(self, event):
        self.called("save", event)

    def state_dict(self):
        return {"count": self.count}


class Talking(raytrain.Callback):
    def __init__(self, wait_for=None):
        self.gate = wait_for

    def on_metrics(self, event):
        print(f"out {event.step} password=hunter2hunter2")  # pragma: allowlist secret
        print("10%\r50%\rerr", event.step, file=sys.stderr)
        while self.gate and event.step == 3 and not os.path.exists(self.gate):
            signal.sigtimedwait([signal.SIGUSR2], 0.05)


class Sabotage(raytrain.Callback):
    """Fails the trial with that rate at that step. Each file `kill-STEP` has the sweep and its trial killed, once."""

    def __init__(self, lr=None, step=0):
        self.lr = lr
        self.step = step

    def on_metrics(self, event):
        if RunFolder.open(event.run).record().config["optimizer"]["lr"] == self.lr and event.step == self.step:
            raise ValueError("a bug in this trial")
        for name in ("kill-sweep", "kill-trial"):
            try:
                order = Path(f"{name}-{event.step}").rename(f"done-{name}-{event.step}")
            except FileNotFoundError:
                continue
            if name == "kill-sweep":
                os.kill(int(order.read_text()), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
