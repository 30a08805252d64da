"""What a worker imports is what the notebook or script holds, or it is refused."""

import importlib
import os
import sys
from pathlib import Path

import pytest

import raytrain
from raytrain.config.importing import code_of, resolve
from raytrain.config.loading import load_config
from raytrain.user_code.importer import importable
from tests.support.runs import LSTM

NET = "class Net:\n    def width(self):\n        return {}\n"
SIZED = "class Net:\n    size = {}\n    def width(self):\n        return self.size\n"
BASE = "class Base:\n    def width(self):\n        return self.size\n"


@pytest.fixture
def notebook(workspace, monkeypatch):
    """Runs cells, and returns the `Net` that they leave."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(workspace))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.syspath_prepend(workspace)
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))

    def run(*cells):
        for cell in cells:
            shell.run_cell(cell, store_history=True).raise_error()
        return shell.user_ns["Net"]

    yield run
    for name in ("net", "sizes"):
        sys.modules.pop(name, None)


def on_a_worker(live):
    config = load_config(LSTM, [{"model": live}])
    loaded = {name: sys.modules.pop(name) for name in ("net", "sizes") if name in sys.modules}
    try:
        with importable(code_of(config), []):
            return resolve(config.model.kind)().width()
    finally:
        sys.modules.update(loaded)


SIX_WIDE = {
    "under a magic": [NET.format(2), "%%time\n" + NET.format(6)],
    "captured": [NET.format(2), "%%capture\n" + NET.format(6)],
    "by exec": [NET.format(2), f"text = {NET!r}.format(2 * 3)\nexec(text)"],
    "only an attribute differs": [SIZED.format(2), "%%time\n" + SIZED.format(6)],
    "old class": [NET.format(6), "Old = Net", NET.format(2), "Net = Old"],
    "old class without methods": [BASE, "class Net(Base): size = 6\nOld = Net", "class Net(Base): size = 2\nNet = Old"],
    "helper": ["def size(): return 2", NET.format("size()"), "%%time\ndef size(): return 6"],
    "reassigned": ["W = 2", NET.format("W"), "for _ in range(2):\n    if W: W += 2"],
    "mutated": ["C = {'w': [2], 'best': float('inf')}", NET.format("C['w'][-1]"), "C['w'].append(6)"],
    "argparse": ["import argparse\na = argparse.Namespace(w=2)", NET.format("a.w"), "a.w = 6"],
    "attribute": [SIZED.format(2), "Net.size = 6"],
    "attribute of a base": [BASE, "class Net(Base): pass", "Base.size = 6"],
    "deleted attribute": [BASE + "    size = 6", "class Net(Base): size = 2", "del Net.size"],
    "settings class": ["class CFG:\n    w = 2", NET.format("CFG.w"), "CFG.w = 6"],
    "attribute from an old value": ["W = 6", SIZED.format("W"), "W = 2"],
    "set by a class method": [SIZED.format(0) + "    @classmethod\n    def to(cls, n): cls.size = n", "Net.to(6)"],
    "method": [NET.format(2), "def wider(self): return 6\nNet.width = wider"],
    "wrapped method": [NET.format(2), "old = Net.width\ndef wider(self): return 3 * old(self)\nNet.width = wider"],
    "library classes": [
        "import abc, dataclasses, enum, functools, typing, torch\n"
        "class Kind(enum.Enum):\n    WIDE = 3\n"
        "class Pair(typing.NamedTuple):\n    left: int = 1\n"
        "@dataclasses.dataclass(frozen=True)\nclass Size:\n"
        "    n: list = dataclasses.field(default_factory=lambda: [2])\n"
        "@functools.wraps(abs)\ndef unused(): pass\n"
        "class Net(torch.nn.Module, abc.ABC):\n    act = staticmethod(lambda x: torch.relu(x))\n"
        "    ones = torch.ones(2)\n"
        "    @functools.cached_property\n    def two(self): return Size().n[0]\n"
        "    @torch.no_grad()\n    def width(self): return Kind.WIDE.value * self.two * Pair().left",
        "import copy\ncopy.deepcopy(Net()).width()",
    ],
}


@pytest.mark.parametrize("case", SIX_WIDE)
def test_a_worker_gets_the_live_class_and_its_live_values(notebook, case):
    live = notebook(*SIX_WIDE[case])
    assert (on_a_worker(live), live().width()) == (6, 6)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([NET.format(2), f"exec({NET!r}.format(6))"], "whose source Python has not kept"),
        (["W = 6", "def size(w=W): return w", NET.format("size()"), "W = 2"], "Run the definition of size again"),
        (["W = 6\nclass Net:\n    def width(self, w=W): return w", "W = 2"], "Run the definition of Net.width again"),
        ([NET.format(2), "Net.width = lambda self: 6"], "Write it with def"),
        (["import torch", SIZED.format("torch.randn(2)")], "Net.size, a Tensor"),
    ],
)
def test_what_no_source_gives_again_is_refused(notebook, cells, message):
    with pytest.raises(raytrain.InputError, match=message):
        on_a_worker(notebook(*cells))


MODULE = """
import random, sizes
CACHE, DRAW, UNUSED = {}, random.random(), 1
class Net:
    scale = 1
    def width(self):
        CACHE[DRAW] = 1
        return sizes.W * self.scale + 0
"""


@pytest.fixture
def imported(notebook):
    Path("net.py").write_text(MODULE)
    Path("sizes.py").write_text("W = 2 * 3\n")
    importlib.invalidate_caches()
    return notebook("import net, sizes\nfrom net import Net\nNet().width()")


def test_a_module_may_keep_a_cache_and_change_where_the_class_does_not_look(imported):
    Path("net.py").write_text("# A comment.\n" + MODULE.replace("random(), 1", "random(), 2"))
    assert on_a_worker(imported) == 6


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("open('sizes.py', 'w').write('W = 2 * 4')", "sizes.W"),
        (f"open('net.py', 'w').write({MODULE.replace('+ 0', '+ 1')!r})", "net.Net.width"),
        ("sizes.W = 8", "sizes.W"),
        ("Net.scale = 2", "net.Net.scale"),
    ],
    ids=["edited value", "edited method", "set value", "set attribute"],
)
def test_a_module_that_is_no_longer_its_file_is_refused(notebook, imported, change, name):
    with pytest.raises(raytrain.InputError, match=f"uses {name}, which is not what that module's file says"):
        on_a_worker(notebook(change))


def test_text_from_the_environment_is_never_stored_but_a_path_or_number_is(notebook, monkeypatch):
    monkeypatch.setenv("LAB_LOGIN", "alice-and-her-words")
    monkeypatch.setenv("LAB_DATA", os.getcwd())
    monkeypatch.setenv("LAB_WIDTH", "6")
    reading = (
        "import os\nW, D, L = int(os.getenv('LAB_WIDTH')), os.getenv('LAB_DATA'), ['as ' + os.getenv('LAB_LOGIN')]"
    )
    assert on_a_worker(notebook(reading, NET.format("D and W"))) == 6
    with pytest.raises(raytrain.InputError, match="uses L, which holds the environment's LAB_LOGIN"):
        on_a_worker(notebook(NET.format("L")))


def test_a_module_that_is_named_is_read_from_its_file_though_an_older_one_was_imported(imported):
    Path("sizes.py").write_text("W = 2 * 4\n")
    with importable(code_of(load_config(LSTM, ["model=net:Net"])), []):
        assert resolve("net:Net")().width() == 8
