"""The mutations of benchmarks/mutations.py still fit the code and the tests. None is run here."""

import re
import shutil

import pytest

from benchmarks.mutations import REPLACEMENTS, IgnoredSetting, all_mutations, ignore, optional_settings
from raytrain.config.loading import load_config
from tests.support.runs import LSTM, ROOT

SECTIONS = ("train", "eval", "checkpoint", "optimizer", "task", "model")
HAS_ONE_VALUE = {"model[preact_resnet].layers"}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_a_replacement_applies_and_leaves_valid_python(name, workspace):
    mutation = REPLACEMENTS[name]
    copy = workspace / mutation.file
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "raytrain" / mutation.file, copy)
    mutation.apply(workspace)
    compile(copy.read_text(), mutation.file, "exec")


def test_every_option_of_training_has_a_mutation_that_ignores_it():
    """A new option needs a test that fails if it is ignored, and a place in `HELD_SETTINGS`."""
    ignored = {mutation.setting for mutation in all_mutations().values() if isinstance(mutation, IgnoredSetting)}
    known = set(optional_settings())
    assert ignored - known == set()
    assert {setting for setting in known - ignored if setting.startswith(SECTIONS)} == HAS_ONE_VALUE


def test_an_ignored_setting_is_stored_and_reads_as_its_default(monkeypatch):
    section, key = optional_settings()["train.batch_size"]
    monkeypatch.setattr(section, key, None, raising=False)  # So that the property is removed afterwards.
    ignore("train.batch_size")
    config = load_config(LSTM)
    assert (config.stored_values()["train"]["batch_size"], config.train.batch_size) == (8, 32)


def test_every_mutation_names_tests_that_exist():
    for tests in {mutation.tests for mutation in all_mutations().values()}:
        source = (ROOT / tests.file).read_text()
        for module in re.findall(r"^from tests\.support\.(\w+) ", source, re.MULTILINE):  # A class may inherit tests.
            source += (ROOT / "tests" / "support" / f"{module}.py").read_text()
        names = re.findall(r"^ *def (test_\w+)", source, re.MULTILINE)
        function_keyword = tests.keyword.partition(" and ")[0]  # The rest chooses among its parameters.
        assert any(function_keyword in name for name in names), tests
