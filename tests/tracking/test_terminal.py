import contextlib
import json
import os
import pty
import re
import subprocess
from pathlib import Path

import pytest

from raytrain.runs.journal import Entry
from raytrain.tracking.terminal import Terminal
from tests.support.runs import COMMAND, LSTM


def test_piped_progress_is_plain_lines_with_the_time_left(capsys):
    terminal = Terminal()
    metrics = {"train/lr": 20, "train/loss": 5, "train/perplexity": 148.413, "speed/tokens_per_second": 4321.5}
    terminal.show(Entry(kind="started", step=100, time=1000, last_step=500, text="Resuming \x1b[2J[bold]"))
    for step in (200, 210):
        terminal.show(Entry(kind="metrics", step=step, time=980 + step / 5, epoch=0.4, last_step=500, metrics=metrics))
    assert capsys.readouterr().err.splitlines() == [
        "Resuming \ufffd[2J[bold]",
        "epoch 0.40  step 200/500  lr 20  loss 5.0000  perplexity 148.41  4,322 tokens/s  1:00 left",
    ]


@pytest.mark.usefixtures("corpus")
def test_a_terminal_gets_a_progress_bar():
    Path("job.yaml").write_text(json.dumps(LSTM))
    ours, theirs = pty.openpty()
    variables = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    with subprocess.Popen([*COMMAND, "train", "job.yaml"], stdout=subprocess.DEVNULL, stderr=theirs, env=variables):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    text = re.sub(r"\x1b\[[0-9;?]*\w", "", shown.decode())
    assert re.search(r"epoch 1.20  step 30/30  ━+  0:00 left\s+lr 0.02  loss \S+  perplexity \S+  \S+ tokens/s", text)
