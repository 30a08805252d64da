"""`train.profile`: a trace of some steps on rank 0, and where their time went."""

import contextlib
import os
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Self

import torch

from raytrain.engine.distributed.group import Group
from raytrain.engine.monitoring.reporting import Reporter

_WARM_UP_STEPS = 3
_PARTS = ("data", "forward", "backward", "exchange", "update", "saving", "evaluation", "other")


class Profile:
    def __init__(self, steps: int | None, group: Group, report: Reporter) -> None:
        self._wanted, self._group, self._report = (steps or 0) * (group.rank == 0), group, report
        self._seen, self._seconds = 0, Counter[str]()
        self._part, self._since = "other", 0.0
        self._trace: torch.profiler.profile | None = None
        self._label, self._thread = contextlib.ExitStack(), threading.get_ident()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def after_step(self) -> None:
        self._seen += 1
        if self._wanted and self._seen == _WARM_UP_STEPS:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it announces its start and its stop.
            self._trace = torch.profiler.profile(acc_events=True)
            self._trace.start()
            self._group.tracker.begin, self._since = self._begin, time.perf_counter()
        elif self._seen == _WARM_UP_STEPS + self._wanted:
            self.finish()

    def finish(self) -> None:
        """Reports what it has, if the run ends first."""
        trace, steps = self._stop(), self._seen - _WARM_UP_STEPS
        if trace and steps > 0:
            with tempfile.TemporaryDirectory() as folder, self._group.tracker.doing("storing"):
                trace.export_chrome_trace(str(path := Path(folder, "trace.json.gz")))
                file = self._report.file(path.name, path.read_bytes())
            self._report.say("note", f"{self._table(steps)}\nOpen {file} in Perfetto, or in chrome://tracing.")
        elif self._wanted:
            self._report.say(
                "warning", f"train.profile skips {_WARM_UP_STEPS} steps first, and got none. Train longer."
            )
        self._wanted = 0

    def _stop(self) -> torch.profiler.profile | None:
        trace, self._trace = self._trace, None
        if trace:
            self._begin("other")
            self._label.close()
            self._group.tracker.begin = lambda _: None
            trace.stop()
        return trace

    def _begin(self, part: str) -> None:
        if self._group.device.type == "cuda":
            torch.cuda.current_stream(self._group.device).synchronize()
        now = time.perf_counter()
        self._seconds[self._part] += now - self._since  # type: ignore[assignment]
        self._part, self._since = part, now
        if threading.get_ident() == self._thread:  # On a GPU, the exchange begins on autograd's thread.
            self._label.close()
            self._label.enter_context(torch.profiler.record_function(part))

    def _table(self, steps: int) -> str:
        total = self._seconds.total()
        rows = [
            f"  {part:<10} {1000 * self._seconds[part] / steps:9.2f} ms {self._seconds[part] / total:6.1%}"
            for part in _PARTS
        ]
        return "\n".join([f"A step of worker 0 takes {1000 * total / steps:.1f} ms, over {steps} steps:", *rows])
