"""Breaks a copy of the code in one way at a time, and expects a test to fail: python benchmarks/mutations.py [WORD]"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
RESUME, RANKS, PLAIN = (f"tests/engine/test_{name}.py" for name in ("resume", "ranks", "against_plain_pytorch"))


class Mutation(NamedTuple):
    file: str
    old: str
    new: str
    tests: str


MUTATIONS = {
    "recurrent state dropped at a resume": Mutation(
        "engine/checkpoint/state.py", "_of_phase(carries, name))", "{})", RESUME
    ),
    "recurrent state dropped between steps": Mutation(
        "engine/step/update.py", "batch.position.batch == 0", "True", PLAIN
    ),
    "a checkpoint's checksum skipped": Mutation(
        "runs/checkpoints.py",
        "StoredFile.of(content) != manifest.files[file]",
        "len(content) != manifest.files[file].size",
        "tests/runs/test_checkpoints.py",
    ),
    "a shard's checksum skipped": Mutation(
        "data/prepared/dataset.py", " and file_sha256(path) == shard.sha256", "", "tests/data/test_dataset.py"
    ),
    "a resumed position off by one": Mutation(
        "engine/checkpoint/state.py", "self.progress.fit_epoch(batches)", "self.progress.batch += 1", RESUME
    ),
    "a window's position off by one": Mutation(
        "data/batches/tokens.py",
        "position.batch * self.window,",
        "position.batch * self.window + 1,",
        "tests/data/test_batches.py",
    ),
    "an unseeded slice": Mutation(
        "engine/step/update.py",
        "reseed(self._runtime.device, self._seed, step, self.phase.name, repeat, index)",
        "pass",
        RANKS,
    ),
    "one seed for all slices": Mutation(
        "engine/step/update.py", "name, repeat, index)", "name, repeat)", "tests/engine"
    ),
    "buffers not restored between slices": Mutation(
        "engine/step/update.py", "if first and buffers:", "if False:", RANKS
    ),
    "gradients added in any order": Mutation(
        "engine/step/update.py", "_slices, self._runtime.exact)", "_slices, False)", RANKS
    ),
}


def first_failure(mutation: Mutation) -> str | None:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(ROOT, copy := Path(scratch, "copy"), ignore=shutil.ignore_patterns(".*", "__pycache__"))
        text = (file := copy / "raytrain" / mutation.file).read_text()
        if text.count(mutation.old) != 1:
            sys.exit(f"{mutation.file} no longer has {mutation.old!r} once. Update this mutation.")
        file.write_text(text.replace(mutation.old, mutation.new))
        command = [sys.executable, "-m", "pytest", "-x", "-q", mutation.tests]
        failed = re.search(
            r"^FAILED (\S+)", subprocess.run(command, cwd=copy, capture_output=True, text=True).stdout, re.M
        )
    return failed[1] if failed else None


def main() -> None:
    survived = False
    for name, mutation in MUTATIONS.items():
        if all(word in name for word in sys.argv[1:]):
            failure = first_failure(mutation)
            print(f"{name}: {failure or 'NO TEST FAILS'}", flush=True)
            survived |= failure is None
    sys.exit(survived)


if __name__ == "__main__":
    main()
