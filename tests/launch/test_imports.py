"""Where Ray's private API is used, and which processes are spared the import of Ray, Ray Train and torch."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import raytrain

PACKAGE = Path(raytrain.__file__).parent
PRIVATE_API = re.compile(
    r"\bray(\.\w+)*\._[a-z]|\bray\.(train\.v2|core\.generated|dashboard)\b|^\s*from ray\S* import .*\b_[a-z]",
    re.MULTILINE,
)


def test_only_one_file_and_one_folder_name_rays_private_api():
    users = [path for path in PACKAGE.rglob("*.py") if PRIVATE_API.search(path.read_text())]
    on_ray = PACKAGE / "launch" / "on_ray"
    assert [path for path in users if path.parent != on_ray / "ray_train"] == [on_ray / "internals.py"]


@pytest.mark.parametrize(
    ("modules", "spared"),
    [
        (["launch.driver", "api.watching", "api.checking"], ["ray", "torch"]),
        (["launch.on_ray.node_checks", "launch.on_ray.coordinator"], ["ray.train", "torch"]),
    ],
)
def test_a_process_imports_nothing_slow_that_it_may_not_need(modules, spared):
    imports = ", ".join(f"raytrain.{module}" for module in modules)
    script = f"import sys, {imports}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(spared).isdisjoint(imported)
