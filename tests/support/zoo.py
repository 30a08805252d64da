"""Runs some cases of benchmarks/zoo."""

import subprocess
import sys


def require_no_miss(*cases):
    command = [sys.executable, "-m", "benchmarks.zoo", "--workers", "1", "2", "--only", *cases]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{len(cases)} of {len(cases)} match" in result.stdout
