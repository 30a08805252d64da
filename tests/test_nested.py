"""Nested state goes through a safetensors file, and comes back as it was."""

from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from raytrain.engine.distributed.group import host_copy
from raytrain.nested import UnsavableError, from_tensors, to_tensors

MATRIX = torch.tensor([[0.0, -1.5], [torch.inf, 0.0]])
ARRAYS = [MATRIX, MATRIX.T.bfloat16(), MATRIX.to(torch.complex128), MATRIX.to_sparse(), MATRIX.to_sparse_csr()]
ARRAYS += [torch.tensor(True), torch.empty(0, 3), np.arange(6, dtype=np.uint16).reshape(2, 3).T, torch.float16]
KEYS = st.sampled_from([0, "0", "a", "a/b", "", "@layout", (1, "b"), None, 0.5])
LEAVES = st.one_of(
    st.sampled_from(ARRAYS), st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.sets(KEYS)
)


def containers(items):
    sequences = st.lists(items, max_size=3)
    mappings = st.dictionaries(KEYS, items, max_size=3)
    kinds = [sequences.map(kind) for kind in (list, tuple, lambda members: deque(members, 4))]
    kinds += [mappings.map(kind) for kind in (dict, OrderedDict, Counter, lambda members: defaultdict(list, members))]
    return st.one_of(kinds)


def described(item):
    if isinstance(item, torch.Tensor):
        return item.dtype, item.layout, item.shape, repr(item.to_dense().tolist())
    if isinstance(item, dict):
        return type(item), getattr(item, "default_factory", None), [(key, described(item[key])) for key in item]
    if isinstance(item, list | tuple | deque):
        return type(item), getattr(item, "maxlen", None), list(map(described, item))
    return item if isinstance(item, set) else repr(item)


@given(st.recursive(LEAVES, containers, max_leaves=8))
def test_state_keeps_its_types_its_order_and_its_values(state):
    content = safetensors.torch.save(host_copy(to_tensors({"layer._extra_state": state})))
    assert described(from_tensors(safetensors.torch.load(content))) == described({"layer._extra_state": state})


def test_an_object_that_needs_a_pickle_is_named_by_its_place():
    with pytest.raises(UnsavableError, match="layer._extra_state holds a function at hooks/1"):
        to_tensors({"layer._extra_state": {"hooks": [None, described]}})
