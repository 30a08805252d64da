"""A task gets the batch that the user's collate made, and may write its loss as a plain script does."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence

from raytrain import Loss, Slice
from raytrain.engine.step.transfer import on_device

CPU = torch.device("cpu")
META = torch.device("meta")
Pair = namedtuple("Pair", "x name")


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class MirroredDict(OrderedDict):
    def __init__(self, x):
        super().__init__(x=x)
        self.x = x


class OwnList(list):
    def __init__(self, x):
        super().__init__([x])
        self.x = x


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor


class Graph:
    """It refers to itself, and moves in place."""

    def __init__(self, x):
        self.x = x
        self.parent = self

    def to(self, device):
        self.x = self.x.to(device)


class Boxes(torch.Tensor):
    """A subclass of Tensor, with a note on its format."""


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda x: x, lambda batch: batch),
        (lambda x: AttributeDict(x=x), lambda batch: batch.x),
        (OwnDict, lambda batch: batch.x),
        (MirroredDict, lambda batch: batch.x),
        (lambda x: defaultdict(list, x=x), lambda batch: batch["absent"] or batch["x"]),
        (lambda x: UserDict(x=x), lambda batch: batch["x"]),
        (lambda x: MappingProxyType({"x": x}), lambda batch: batch["x"]),
        (OwnList, lambda batch: batch.x),
        (Frozen, lambda batch: batch.x),
        (Slotted, lambda batch: batch.x),
        (Graph, lambda batch: batch.parent.x),
        (lambda x: Pair(x, "name"), lambda batch: batch.x),
        (lambda x: SimpleNamespace(inner=Frozen(x)), lambda batch: batch.inner.x),
        (lambda x: ([x], [{"boxes": x}]), lambda batch: batch[1][0]["boxes"]),
        (lambda x: pack_sequence([x]), lambda batch: batch.data),
    ],
)
def test_a_batch_keeps_its_class_on_the_device_and_shares_nothing_with_the_hosts(make, read):
    host = make(torch.ones(2))
    moved = on_device(host, META)
    assert (type(moved), read(moved).device) == (type(host), META)
    read(on_device(host, CPU)).zero_()
    assert read(host).tolist() == [1, 1]


@pytest.mark.parametrize("kind", [OwnDict, MirroredDict])
def test_an_attribute_that_is_an_item_stays_that_item(kind):
    batch = on_device(kind(torch.ones(2)), CPU)
    assert batch.x is batch["x"]


@pytest.mark.parametrize("name", ["BatchEncoding", "BatchFeature"])
def test_a_phase_may_empty_a_hugging_face_batch_and_the_next_gets_it_whole(name):
    host = getattr(pytest.importorskip("transformers"), name)({"input_ids": torch.ones(2), "labels": torch.ones(2)})
    rows = Slice(on_device(host, META))
    assert (type(rows.columns), rows.pop("labels").device, rows.input_ids.device) == (type(host), META, META)
    assert [tensor.device for tensor in host.values()] == [CPU, CPU]


def test_unusual_tensors_and_plain_values_arrive_as_they_were():
    boxes = torch.ones(2, 4).as_subclass(Boxes)
    boxes.format = "xyxy"
    ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    plain = {"name": "cat", "none": None, "size": torch.Size([2]), "path": Path("cat.png"), "lengths": [2, 3]}
    batch = on_device({"boxes": boxes, "ragged": ragged, "sparse": torch.eye(2).to_sparse_csr(), **plain}, CPU)
    assert (type(batch["boxes"]), batch["boxes"].format) == (Boxes, "xyxy")
    assert [len(row) for row in batch["ragged"].unbind()] == [2, 3]
    assert batch["sparse"].layout == torch.sparse_csr
    assert repr({key: batch[key] for key in plain}) == repr(plain)


def test_arrays_of_numbers_become_tensors_in_a_collection_and_stay_arrays_in_an_object():
    numbers = np.arange(3)[::-1]
    record = SimpleNamespace(x=torch.ones(1), ids=numbers)
    batch = on_device({"numbers": numbers, "names": np.array(["a"]), "record": record}, CPU)
    assert batch["numbers"].equal(torch.tensor([2, 1, 0]))
    assert type(batch["names"]) is type(batch["record"].ids) is np.ndarray
    batch["numbers"] += 1
    batch["record"].ids += 1
    assert numbers.tolist() == [2, 1, 0]


def as_scripts_write_it(rows):
    def model(x, y, z=0):
        return x + 2 * y + z

    first, second = rows
    results = [first, second, model(*rows), rows.x, rows.get("y"), rows["x"] * len(rows) * ("x" in rows)]
    results += [rows[key] for key in rows.keys()] + [value for _, value in rows.items()]  # noqa: SIM118
    rows["z"] = rows.pop("y")
    return torch.stack([*results, rows["z"] * ("y" not in rows) * (rows.get("y") is None)])


@pytest.mark.parametrize("kind", [dict, UserDict, AttributeDict])
def test_rows_stand_for_their_batch_and_trace_as_one_graph(kind):
    for function in (as_scripts_write_it, torch.compile(as_scripts_write_it, backend="eager", fullgraph=True)):
        rows = Slice(kind(x=torch.tensor(1), y=torch.tensor(3)))
        assert function(rows).tolist() == [1, 3, 7, 1, 3, 2, 1, 3, 1, 3, 3]
    assert dict(**rows) == dict(copy.copy(rows)) == {"x": 1, "z": 3}


def test_a_slice_keeps_its_own_fields_and_is_true_without_a_length():
    rows = Slice({"step": "column"}, step=4)
    assert (rows.step, rows["step"], hasattr(rows, "absent")) == (4, "column", False)
    assert Slice(Frozen(torch.ones(1)))


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels)


def selected_mean(logits, labels):
    return logits.square().sum(1)[labels >= 0].mean()


def masked_mean(logits, labels):
    return (logits.square().sum(1) * (labels >= 0)).sum() / (labels >= 0).sum()


@pytest.mark.parametrize("as_count", [int, torch.as_tensor])
@pytest.mark.parametrize("mean_of", [cross_entropy, selected_mean, masked_mean])
def test_a_slice_whose_labels_are_all_ignored_adds_nothing_to_a_mean(mean_of, as_count):
    torch.manual_seed(0)
    logits = nn.Linear(3, 2)(torch.randn(6, 3))
    labels = torch.tensor([0, 1, -100, -100, 1, -100])
    losses = []
    for part, targets in zip(logits.split(2), labels.split(2), strict=True):
        mean = mean_of(part, targets)
        losses.append(Loss.mean(mean, as_count((targets >= 0).sum()), tensor=mean, number=mean.item()))
    expected = pytest.approx(3 * mean_of(logits, labels).item())
    assert sum(loss.total.item() for loss in losses) == expected
    for name in ("tensor", "number"):
        assert sum(torch.as_tensor(loss.terms[name]).item() for loss in losses) == expected


@pytest.mark.parametrize("count", [2, torch.tensor(2)])
def test_a_mean_over_something_keeps_its_nan(count):
    assert Loss.mean(torch.tensor(float("nan")), count).total.isnan()


def test_a_mean_never_reads_its_count_on_the_host():
    assert Loss.mean(torch.ones((), device=META), torch.ones((), device=META), term=0.5).total.device == META
