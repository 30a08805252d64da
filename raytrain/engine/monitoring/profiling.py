"""The profiler behind `train.profile`: a trace of some steps on rank 0, and a table of where their time went."""

import contextlib
import os
import tempfile
import threading
import time
from pathlib import Path

import torch

from raytrain.engine.distributed.group import Group
from raytrain.engine.monitoring.reporting import Reporter

_WARM_UP_STEPS = 3
_SECTIONS = ("data", "forward", "backward", "replay", "exchange", "update", "saving", "evaluation", "other")


class Profiler:
    """Traces `steps` steps after a warm-up, and times the sections that the activity tracker announces in them."""

    def __init__(self, steps: int | None, group: Group, reporter: Reporter) -> None:
        self._steps = steps if group.rank == 0 else None
        self._group = group
        self._reporter = reporter
        self._traced = -_WARM_UP_STEPS
        """The steps in the trace so far. It is negative during the warm-up."""
        self._trace: torch.profiler.profile | None = None
        self._seconds = dict.fromkeys(_SECTIONS, 0.0)
        self._section = "other"
        self._label = contextlib.ExitStack()
        self._thread = threading.get_ident()

    def step(self) -> None:
        """Counts a finished step, and starts or ends the trace when that is due."""
        self._traced += 1
        if self._steps and self._traced == 0:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it announces its start and its stop.
            self._trace = torch.profiler.profile(acc_events=True)
            self._trace.start()
            self._group.tracker.begin = self._begin
            self._section_start = time.perf_counter()
        elif self._traced == self._steps:
            self.finish()

    def finish(self) -> None:
        """Ends the trace, and reports it. A run that ends early gets the steps so far."""
        trace = self._trace
        self.close()
        if trace and self._traced > 0:
            with tempfile.TemporaryDirectory() as folder, self._group.tracker.doing("storing"):
                path = Path(folder, "trace.json.gz")
                trace.export_chrome_trace(str(path))
                location = self._reporter.log_file(path.name, path.read_bytes())
            self._reporter.note(f"{self._table()}\nOpen {location} in Perfetto, or in chrome://tracing.")
        elif self._steps:
            self._reporter.warn(f"train.profile skips {_WARM_UP_STEPS} steps first, and got none. Train longer.")
        self._steps = None

    def close(self) -> None:
        """Ends the trace without a report."""
        if trace := self._trace:
            self._trace = None
            self._begin("other")
            self._label.close()
            self._group.tracker.begin = lambda _: None
            trace.stop()

    def _begin(self, section: str) -> None:
        if self._group.device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                return
            torch.cuda.current_stream(self._group.device).synchronize()
        now = time.perf_counter()
        self._seconds[self._section] += now - self._section_start
        self._section = section
        self._section_start = now
        if threading.get_ident() == self._thread:  # On a GPU, the gradient sync begins on autograd's thread.
            self._label.close()
            self._label.enter_context(torch.profiler.record_function(section))

    def _table(self) -> str:
        steps = self._traced
        total = sum(self._seconds.values())
        lines = [f"A step of worker 0 takes {1000 * total / steps:.1f} ms, over {steps} steps:"]
        for section, seconds in self._seconds.items():
            if seconds or section != "replay":
                lines.append(f"  {section:<10} {1000 * seconds / steps:9.2f} ms {seconds / total:6.1%}")
        return "\n".join(lines)
