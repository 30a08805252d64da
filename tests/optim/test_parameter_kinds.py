"""The built-in optimizers on every type and layout of parameter and gradient, against torch's default code."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim

from raytrain.config.section import SettingError
from raytrain.engine.distributed.optimizer_sharding import OptimizerShards
from raytrain.engine.monitoring.inspection import graph, histograms, inspected
from tests.optim.pairs import (
    ROWS,
    built,
    dense_gradient,
    drawn,
    ours,
    parameters_of,
    plain,
    require_as_plain,
    saved,
    set_gradients,
)

RULES = {
    "sgd": (optim.SGD, {}),
    "momentum": (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "adam": (optim.Adam, {"eps": 0.01}),
    "adamw": (optim.AdamW, {"eps": 0.01, "weight_decay": 0.1}),
    "rmsprop": (optim.RMSprop, {"eps": 0.01, "alpha": 0.5, "momentum": 0.5}),
}
KINDS = {
    "bf16": lambda: drawn(8, 9).bfloat16(),
    "fp16": lambda: drawn(8, 9).half(),
    "float64": lambda: drawn(8, 9).double(),
    "complex": lambda: drawn(8, 9, dtype=torch.complex64),
    "columns": lambda: drawn(8, 20)[:, 3:12],
    "every_other": lambda: drawn(80)[::2],
    "transposed": lambda: drawn(8, 9).T,
    "channels_last": lambda: drawn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last),
    "scalar": drawn,
    "bf16_scalar": lambda: drawn().bfloat16(),
    "empty": lambda: drawn(0, 3),
}


def rule(name, **more):
    """raytrain's settings, and the plain optimizer that they stand for."""
    factory, options = RULES[name]
    return {"kind": name, "lr": 0.1, **options, **more}, partial(factory, lr=0.1, **options)


def two_matrices():
    return {"often": drawn(8, 9), "seldom": drawn(8, 9, seed=-1)}


def now_and_then(name, parameter, step):
    return dense_gradient(name, parameter, step) if step in {"often": (0, 1, 3), "seldom": (1,)}[name] else None


def some_rows(name, parameter, step):
    gradient = dense_gradient(name, parameter, step)
    if name == "often":
        return gradient
    gradient[step::2] = 0
    return gradient.to_sparse(1)


def all_rows(name, parameter, step):
    return some_rows(name, parameter, step).to_dense()


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("kind", KINDS)
def test_any_parameter_beside_an_ordinary_one_takes_torchs_steps(kind, name):
    def make():
        return {"odd": KINDS[kind](), "ordinary": drawn(5, 7)}

    settings, factory = rule(name, clip=7)
    expected = plain(factory, make, clip=partial(nn.utils.clip_grad_norm_, max_norm=7))
    tolerance = 4 * 2**-6 if "16" in kind else 1e-5  # One rounding of bf16 at each step.
    require_as_plain(settings, expected, make, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", RULES)
def test_a_float64_parameter_keeps_its_precision_under_clipping(name):
    def make():
        return {"weight": KINDS["float64"]()}

    settings, factory = rule(name, clip=1)
    expected = plain(factory, make, clip=partial(nn.utils.clip_grad_norm_, max_norm=1))
    require_as_plain(settings, expected, make, atol=1e-13, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_muon_moves_any_parameter_as_it_moves_a_contiguous_wide_one(kind):
    def make():
        return {"odd": KINDS[kind]()}

    def widened(tensor):
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()

    def wide_gradient(name, parameter, step):
        return widened(dense_gradient(name, KINDS[kind](), step))

    settings = {"kind": "muon", "lr": 0.1}
    expected = ours(settings, lambda: {"odd": widened(KINDS[kind]())}, wide_gradient)
    require_as_plain(settings, expected, make, atol=0.04 if "16" in kind else 1e-5, rtol=0, check_dtype=False)


@pytest.mark.parametrize("name", ["momentum", "adam"])
def test_a_parameter_that_is_given_another_layout_while_it_trains_takes_torchs_steps(name):
    def gradient_of(name, parameter, step):
        if step == 2:
            parameter.data = parameter.data.T.contiguous().T
        return dense_gradient(name, parameter, step)

    settings, factory = rule(name)
    torch.testing.assert_close(ours(settings, two_matrices, gradient_of), plain(factory, two_matrices, gradient_of))


@pytest.mark.parametrize("clip_kind", ["norm", "value"])
@pytest.mark.parametrize("name", RULES)
def test_a_parameter_without_a_gradient_is_left_alone(name, clip_kind):
    settings, factory = rule(name, clip=100, clip_kind=clip_kind)
    require_as_plain(settings, plain(factory, two_matrices, now_and_then), two_matrices, now_and_then)


@pytest.mark.parametrize("name", ["momentum", "adamw", "muon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_skipped_first_update_leaves_no_trace(name, dtype):
    def make():
        return {"matrix": drawn(8, 9).to(dtype), "vector": drawn(40)}

    def gradient_of(name, parameter, step):
        return dense_gradient(name, parameter, step - 1) * (1 if step else math.inf)

    settings = {"kind": name, "lr": 0.1, "weight_decay": 0.1}
    skipped = ours(settings, make, gradient_of, steps=3, resumes=True)
    torch.testing.assert_close(skipped, ours(settings, make, steps=2), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_gradient_that_is_summed_over_a_large_batch_has_a_true_norm(dtype):
    weight = nn.Parameter(torch.zeros(1001, dtype=dtype))
    weight.grad = torch.full_like(weight, 2**15)
    norm = built({"kind": "sgd", "lr": 1}, {"weight": weight}).step(1.0, torch.tensor(2.0**17))
    assert norm.item() == pytest.approx(math.sqrt(1001) / 4)
    assert weight.unique().item() == -0.25


@pytest.mark.parametrize("name", ["sgd", "momentum", "adam", "adamw"])
def test_the_host_never_reads_a_number_in_an_update_of_ordinary_parameters(name, monkeypatch):
    parameters = parameters_of(lambda: {kind: KINDS[kind]() for kind in ("channels_last", "transposed", "scalar")})
    parameters["frozen"] = nn.Parameter(KINDS["complex"](), requires_grad=False)
    optimizer = built(rule(name, clip=1)[0], parameters)
    set_gradients(parameters, dense_gradient, 0, ROWS)
    parameters["frozen"].grad = None
    with monkeypatch.context() as patch:
        for method in ("__bool__", "__float__", "item"):
            patch.setattr(torch.Tensor, method, None)
        optimizer.step(1.0, torch.tensor(ROWS))
    assert parameters["scalar"] != drawn()


CLIPS = {
    "norm": partial(nn.utils.clip_grad_norm_, max_norm=0.5),
    "tensor_norm": lambda parameters: [nn.utils.clip_grad_norm_(parameter, 0.5) for parameter in parameters],
    "value": partial(nn.utils.clip_grad_value_, clip_value=0.5),
}


@pytest.mark.parametrize("clip_kind", CLIPS)
@pytest.mark.parametrize("name", RULES)
def test_a_sparse_gradient_trains_as_its_dense_form_does(name, clip_kind):
    settings, factory = rule(name, clip=0.5, clip_kind=clip_kind)
    require_as_plain(settings, plain(factory, two_matrices, all_rows, clip=CLIPS[clip_kind]), two_matrices, some_rows)


def test_bare_sgd_keeps_a_gradient_sparse():
    assert ours({"kind": "sgd"}, two_matrices, some_rows)["seldom"].grad.is_sparse


def test_a_sparse_parameter_is_refused_with_an_optimizer_that_trains_it():
    def make():
        return {"edges": drawn(3, 3).to_sparse()}

    def gradient_of(name, parameter, step):
        return drawn(3, 3, seed=step).to_sparse()

    with pytest.raises(SettingError, match=r"sparse tensor edges\. Use torch\.optim:SGD"):
        ours({"kind": "adam"}, make, gradient_of)
    trained = ours({"kind": "torch.optim:SGD", "lr": 0.1}, make, gradient_of)["edges"]
    expected = plain(partial(optim.SGD, lr=0.1), make, gradient_of)["edges"]
    torch.testing.assert_close(trained.to_dense(), expected.to_dense())


def test_shards_divide_what_trains_and_together_make_the_whole_update():
    def make():
        frozen = nn.Parameter(drawn(50, 50), requires_grad=False)
        return {"thawed": frozen, **two_matrices()}

    settings = {"kind": "adamw", "lr": 0.1, "clip": 1}
    whole = ours(settings, make, steps=1)
    owners = []
    for rank in range(2):
        parameters = parameters_of(make)
        optimizer = built(settings, parameters)
        OptimizerShards(optimizer, SimpleNamespace(rank=rank, world_size=2))
        set_gradients(parameters, dense_gradient, 0, ROWS)
        optimizer.step(1.0, torch.tensor(ROWS))
        owned = {key.partition("/")[0] for key in saved(optimizer)["tensors"]}
        owners.append(owned)
        for name, parameter in parameters.items():
            assert parameter.equal(whole[name] if name in owned else make()[name])
            torch.testing.assert_close(parameter.grad, whole[name].grad)
    assert owners == [{"often", "thawed"}, {"seldom"}]


def test_histograms_describe_every_kind_of_weight_and_gradient():
    model = nn.ParameterDict(parameters_of(lambda: {kind: make() for kind, make in KINDS.items()}))
    model["huge"] = nn.Parameter(torch.tensor([1e30, 2e30]))
    model["mask"] = nn.Parameter(torch.tensor([0, -math.inf]))
    model["columns"].grad = some_rows("columns", model["columns"], 0)
    described = histograms(inspected(model, lambda _, tensor: tensor))
    counts = {name: sum(histogram.counts) for name, histogram in described.items()}
    expected = {f"weights/{kind}": make().numel() for kind, make in KINDS.items() if kind != "empty"}
    assert counts == {**expected, "weights/complex": 144, "weights/huge": 2, "gradients/columns": 36}
    assert described["weights/huge"].squares == pytest.approx(5e60)
    assert described["weights/complex"].squares == pytest.approx(model["complex"].abs().square().sum().item())


class Remembering(nn.Module):
    """Has a sparse embedding, a complex parameter and extra state, and changes its buffers even in an evaluation."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 3, sparse=True)
        self.phase = nn.Parameter(KINDS["complex"]())
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("seen", torch.zeros(0))

    def get_extra_state(self):
        return {"note": "not a tensor"}

    def forward(self, tokens):
        self.calls.add_(1)
        self.seen = torch.cat([self.seen, tokens])
        return self.table(tokens) * self.phase.abs().sum()


def test_the_graph_of_an_odd_model_is_traced_and_leaves_its_buffers_as_they_were():
    model = Remembering()
    assert b"aten::embedding" in graph(SimpleNamespace(model=model, evaluate=model), torch.tensor([1, 2]))
    assert (model.calls.item(), len(model.seen)) == (0, 0)
