"""What the manual tells a reader to type."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.runs import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")))}
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# No program is on the path, so bash only quotes, expands and loops.
_RECORDER = """
raytrain() { printf '%s\\0' "$@" >>"$CALLS"; printf '\\1' >>"$CALLS"; }
command_not_found_handle() { :; }
source() { :; }
"""


def blocks(page):
    """Each with its language."""
    return _BLOCK.findall(PAGES[page].read_text())


def prose(path):
    return _BLOCK.sub("", path.read_text())


def calls(script):
    """The arguments of each `raytrain` command, as a shell passes them."""
    subprocess.run(["bash", "-n", "-c", script], check=True)
    with tempfile.TemporaryDirectory() as empty:
        record = Path(empty, "calls")
        record.touch()
        command = [shutil.which("bash"), "-c", _RECORDER + script]
        subprocess.run(command, env={"PATH": empty, "CALLS": str(record)}, cwd=empty, capture_output=True)
        return [call.split("\0")[:-1] for call in record.read_text().split("\1")[:-1]]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
