"""Stored loss curves show a change in the mathematics that every count of workers would share.

After a change that is meant to move them, or for a new task or model, run this file with STORE_CURVES=1 and without -n.
"""

import json
import os

import pytest

from tests.support.registry import combinations
from tests.support.runs import ROOT, curve, train

STORED = ROOT / "tests" / "fixtures" / "loss-curves.json"
# With an epoch's end, and its short batch, for images. Later steps would let another CPU's rounding grow.
STEPS = 8
# On 8 by 8 images its last norms see one or two values, so the rounding of a CPU decides its curve.
CASES = [case for case in combinations() if "preact_resnet" not in case.id]


@pytest.mark.usefixtures("corpus", "images", "sequences")
@pytest.mark.parametrize(("config", "settings"), CASES)
def test_the_losses_are_those_that_were_stored(config, settings, request):
    # Adam would turn the rounding of an image model's smallest gradients into whole steps.
    optimizer = {} if settings["task"]["kind"] == "lm" else {"optimizer.kind": "sgd", "optimizer.lr": 0.003}
    status = train(settings, optimizer, f"train.steps={STEPS}", config=config)
    losses = {name: list(curve(name).values()) for name in sorted(status.metrics) if name.endswith("loss")}
    stored = json.loads(STORED.read_text())
    case = request.node.callspec.id
    if os.environ.get("STORE_CURVES"):
        stored[case] = {name: [float(f"{value:.7g}") for value in values] for name, values in losses.items()}
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(curves)}" for name, curves in sorted(stored.items()))
        STORED.write_text(f"{{\n{lines}\n}}\n")
    assert max(map(len, losses.values())) == STEPS
    assert losses == {name: pytest.approx(values, rel=1e-3, abs=1e-4) for name, values in stored[case].items()}
