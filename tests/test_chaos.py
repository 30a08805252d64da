import subprocess
import sys

import pytest

from tests.support.runs import ROOT

pytestmark = pytest.mark.clusters


@pytest.mark.timeout(1200)
def test_a_short_chaos_run_ends_with_an_undisturbed_runs_weights(minio):
    result = subprocess.run(
        [sys.executable, ROOT / "benchmarks" / "chaos.py", "lm", "--short"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "the weights are equal" in result.stdout
