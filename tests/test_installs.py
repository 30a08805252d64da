"""As a new user: an install outside the checkout, an empty folder, and no root."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from tests.support.runs import ROOT, write_corpus
from tests.support.servers import require

pytestmark = [pytest.mark.installs, pytest.mark.timeout(1500)]

NOBODY = 65534
IS_ROOT = os.geteuid() == 0
AS_USER = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"] if IS_ROOT else []


def call(*command, **options):
    options.setdefault("env", {name: value for name, value in os.environ.items() if name != "PYTHONPATH"})
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, umask=0o022, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    return result


@pytest.fixture
def place():
    """Unlike pytest's own folders, another user can enter it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def repository(place):
    """The checkout as it stands, committed."""
    copy = place / "source"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", ".venv", ".tools", "*_cache"))
    git = ["git", "-C", copy, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "-m", "Start"]):
        call(*git, *arguments)
    return copy


@pytest.fixture
def environment(place):
    check = ["-c", "import ensurepip, sys; sys.exit(sys.version_info < (3, 11))"]
    candidates = [Path(path).resolve() for path in (sys.executable, "/usr/bin/python3") if os.path.exists(path)]
    # A new shell, since setpriv itself still has root's rights when it starts a program.
    usable = [
        each
        for each in candidates
        if not subprocess.call([*AS_USER, "env", each, *check], cwd=place, stderr=subprocess.DEVNULL)
    ]
    require(usable, "A Python that a user other than root can run")
    call(usable[0], "-m", "venv", place / "venv")
    return place / "venv" / "bin"


def lowest_versions():
    """Of all but torch, whose wheels take gigabytes. `make test-torch` tries its other releases."""
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [each for each in wanted if not each.startswith("torch")]
    return [re.sub(r"(\[.*\])?>=([\d.]+).*", r"==\2", each) for each in wanted]


def train_as_a_new_user(environment, place):
    shutil.rmtree(place / "source")
    home = place / "home"
    home.mkdir()
    write_corpus(place)
    shutil.copy(place / "train.txt", home / "my book.txt")
    if IS_ROOT:
        for path in (home, home / "my book.txt"):
            os.chown(path, NOBODY, NOBODY)

    def raytrain(*arguments):
        command = [*filter(None, [os.environ.get("ISOLATE")]), *AS_USER, "raytrain", *arguments]
        variables = {"HOME": str(home), "PATH": f"{environment}:/usr/sbin:/usr/bin:/sbin:/bin"}
        result = call(*command, cwd=home, env=variables)
        assert not re.search("Traceback|Warning", result.stderr), result.stderr
        return result

    trained = raytrain("train", "demo", "train.steps=60", "--json")
    status = json.loads(trained.stdout)
    assert (status["state"], status["workers"], status["metrics"]["valid/loss"] < 3) == ("finished", 2, True)
    assert "See the curves in MLflow" in trained.stderr
    own = json.loads(
        raytrain("train", "shakespeare-gpt-fast", "data.train=my book.txt", "train.steps=30", "--json").stdout
    )
    assert (own["state"], own["metrics"]["valid/loss"] < 2) == ("finished", True)
    assert raytrain("generate", "runs/shakespeare-gpt-fast", "--prompt", "the owl").stdout.startswith("the owl")
    assert (home / "runs" / "demo" / "run.json").stat().st_uid != 0


def test_the_wheel_trains_a_shipped_config_and_a_users_text(environment, repository, place):
    call(environment / "pip", "wheel", "--no-deps", "--wheel-dir", place / "dist", repository)
    (wheel,) = (place / "dist").glob("*.whl")
    call(environment / "pip", "install", "--constraint", ROOT / "constraints.txt", wheel)
    train_as_a_new_user(environment, place)


def test_a_git_url_does_too_with_the_lowest_versions_that_are_allowed(environment, repository, place):
    lowest = place / "lowest.txt"
    lowest.write_text("\n".join(lowest_versions()))
    call(environment / "pip", "install", "-c", ROOT / "constraints.txt", "-c", lowest, f"git+{repository.as_uri()}")
    train_as_a_new_user(environment, place)
