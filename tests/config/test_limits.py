"""A config that is wrong on a large scale gets a short refusal."""

from pathlib import Path

import pytest

from raytrain.config.loading import load_config
from raytrain.errors import InputError
from tests.support.runs import LSTM

MANY = {f"bad{number}": 1 for number in range(40_000)}


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        load_config(*arguments)
    assert len(str(caught.value)) < 3000
    return str(caught.value)


@pytest.mark.parametrize(
    ("override", "start"),
    [
        (MANY, "argument: bad0 is not a setting"),
        ({"model": MANY}, "argument: model.bad0 is not a setting"),
        ({"optimizer.phases": {name: {"bad": 1} for name in MANY}}, "argument: optimizer.phases.bad0.bad is not"),
    ],
    ids=["top", "nested", "phases"],
)
def test_only_the_first_mistakes_are_listed(override, start):
    lines = refusal(LSTM, [override]).splitlines()
    assert lines[0].startswith(start)
    assert lines[10:] == ["These are the first 10 mistakes, and there are more. Is this a config?"]


def test_too_many_keys_or_overrides_are_not_even_read():
    Path("labels.yaml").write_text("".join(f"{name}: 1\n" for name in MANY) + "\t not YAML")
    assert refusal("labels.yaml").startswith("labels.yaml has over 10,000 keys")
    assert refusal(LSTM, [f"{name}=1" for name in MANY]).startswith("There are 40,000 overrides")


@pytest.mark.parametrize(
    ("override", "part"),
    [
        ("train.steps={}", "train.steps should be an integer"),
        ("{}=1", "is not a setting"),
        ("{}", "is not an override"),
        ("a." * 5000 + "a=1", "has over 32 levels"),
        ("train={{[a, b]: 1}}", "stands where a key should"),
    ],
    ids=["value", "key", "neither", "deep", "list as key"],
)
def test_a_huge_key_or_value_is_not_repeated(override, part):
    assert part in refusal(LSTM, [override.format("x" * 100_000)])
