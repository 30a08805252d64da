"""Writes a trained task as one ONNX file, once onnxruntime has given the same outputs as torch."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from raytrain.engine.checkpoint.trained import Trained
from raytrain.errors import InputError
from raytrain.exports.onnx_graph import Graph, Port
from raytrain.user_code.importer import user_code_errors

MAX_BYTES = 2 << 30
OPSET = 18
_TOLERANCE = 2e-3
"""Of the largest output."""
_ADVICE = "Choose --format mlflow, which runs the model in torch."


def write_onnx(trained: Trained, path: Path, classes: list[str] | None = None) -> dict[str, Any]:
    """Returns the graph's `inputs` and `outputs` with their shapes, and its largest `difference` from torch."""
    onnx, runtime = _import_onnx()
    if trained.config.model.lora or any(
        each.dtype in (torch.float16, torch.bfloat16) for each in trained.task.model.parameters()
    ):
        trained.task.model.float()
    if (size := sum(each.nbytes for each in trained.task.model.parameters())) > MAX_BYTES:
        raise InputError(f"The weights take {size / 1e9:.1f} GB, and one ONNX file holds 2.1. {_ADVICE}")
    graph = Graph(trained, classes).eval()
    generator = torch.Generator().manual_seed(0)
    example = [_example(port, (3, *port.shape), generator) for port in graph.ports.values()]
    with torch.no_grad(), user_code_errors("The task's predict, tried on made-up inputs,"):
        names = list(graph.outputs(*example))
    _fix_refused_sizes(graph, generator)
    model = _traced(graph, example, [f"{name}_out" if name in graph.ports else name for name in names])
    difference = _compare(runtime, model, graph, generator)
    _use_names(onnx, model, graph)
    onnx.helper.set_model_props(model, {**graph.metadata, "step": str(trained.progress.step)})
    session = _session(runtime, model)
    path.write_bytes(model.SerializeToString())
    ends = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
    return {key: {each.name: each.shape for each in found} for key, found in ends.items()} | {"difference": difference}


def _import_onnx() -> tuple[Any, Any]:
    try:
        import onnx
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise InputError("--format onnx needs more packages. Run: pip install onnx onnxruntime onnxscript") from None
    return onnx, onnxruntime


def _example(port: Port, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if port.dtype.is_floating_point:
        return (torch.rand(shape, generator=generator) * (port.high - 1)).to(port.dtype)
    values = torch.randint(port.high, shape, generator=generator)
    # These may be a mask, which must leave something to read.
    return (
        values.sort(-1, descending=True).values.index_fill(-1, torch.tensor(0), 1)
        if port.high == 2 and port.shape
        else values
    ).to(port.dtype)


def _fix_refused_sizes(graph: Graph, generator: torch.Generator) -> None:
    """Fixes the dimensions that the model takes at no other size. Those of one size grow together, as a mask must."""
    ports = graph.ports.values()
    for size in {port.shape[index] for port in ports for index in port.free}:
        grown = [[index for index in port.free if port.shape[index] == size] for port in ports]
        inputs = [
            _example(port, (2, *(each + (index in indices) for index, each in enumerate(port.shape))), generator)
            for port, indices in zip(ports, grown, strict=True)
        ]
        try:
            with torch.no_grad():
                graph.outputs(*inputs)
        except Exception:  # A model may refuse a shape with any error.
            for port, indices in zip(ports, grown, strict=True):
                for index in indices:
                    del port.free[index]


def _traced(graph: Graph, example: list[Tensor], outputs: list[str]) -> Any:
    """A dimension stays free unless the model fixes its size."""
    free = [
        dict.fromkeys([0, *(index + 1 for index in port.free)], torch.export.Dim.AUTO) for port in graph.ports.values()
    ]
    try:
        with _silenced(), _symbolic_lengths(), torch.no_grad():
            program = torch.onnx.export(
                graph,
                tuple(example),
                input_names=list(graph.ports),
                output_names=outputs,
                dynamic_shapes=(tuple(free),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # Tracing fails in many ways.
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:300].rstrip(".")
        raise InputError(f"torch cannot turn this model into ONNX: {reason}. {_ADVICE}") from None
    assert program is not None
    model = program.model_proto
    _name_free_dimensions(model, graph)
    for node in model.graph.node:
        del node.metadata_props[:]  # They hold tracebacks, with this machine's paths.
    return model


def _name_free_dimensions(model: Any, graph: Graph) -> None:
    names: dict[str, str] = {}
    for value, port in zip(model.graph.input, graph.ports.values(), strict=True):
        for index, dimension in enumerate(value.type.tensor_type.shape.dim):
            if dimension.dim_param:
                names.setdefault(dimension.dim_param, port.free.get(index - 1, "batch"))
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param in names:
                dimension.dim_param = names[dimension.dim_param]


def _compare(runtime: Any, model: Any, graph: Graph, generator: torch.Generator) -> float:
    """Tries other sizes than were traced, wherever the graph says that it takes them."""
    session = _session(runtime, model)
    for found in session.get_inputs():
        needs_length = graph.ports[found.name].free.get(0, "").endswith("tokens")
        if not all(isinstance(size, str) for size in found.shape[: 1 + needs_length]):
            raise InputError(f"torch can trace this model only for {found.name} of the shape {found.shape}. {_ADVICE}")
    largest = 0.0
    for rows, extra in ((1, 0), (5, 1)):
        inputs = {}
        for found, port in zip(session.get_inputs(), graph.ports.values(), strict=True):
            sizes = [
                size + extra * isinstance(stated, str) for size, stated in zip(port.shape, found.shape[1:], strict=True)
            ]
            inputs[found.name] = _example(port, (rows, *sizes), generator)
        with torch.no_grad(), user_code_errors("The task's predict, tried on made-up inputs,"):
            expected = graph.outputs(*inputs.values())
        with _explaining(runtime):
            results = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        for (name, wanted), result in zip(expected.items(), results, strict=True):
            if name != "class" or not graph.classes:  # Rounding may break a tie otherwise.
                largest = max(largest, _difference(name, wanted.double().numpy(), result))
    return largest


def _difference(name: str, wanted: Any, result: Any) -> float:
    scale = max(1.0, float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)))
    if wanted.shape != result.shape or not np.allclose(result, wanted, 0, _TOLERANCE * scale, equal_nan=True):
        raise InputError(
            f"onnxruntime gives another {name} than torch, so nothing is written. The model may draw random numbers, "
            f"or branch on its input. {_ADVICE}"
        )
    return float(np.abs(result - wanted)[np.isfinite(wanted)].max(initial=0))


def _use_names(onnx: Any, model: Any, graph: Graph) -> None:
    """Has the graph take categories, and give the class, by name. An unknown name is then an error."""
    helper = onnx.helper
    nodes = model.graph.node
    for value, port in zip(model.graph.input, graph.ports.values(), strict=True):
        if names := port.categories:
            coded, checked, table = (f"{value.name}/{part}" for part in ("code", "known", "codes"))
            _rename(model, value.name, checked)
            codes = list(range(len(names)))
            lookup = {"keys_strings": names, "values_int64s": codes, "default_int64": len(names)}
            model.graph.initializer.append(helper.make_tensor(table, onnx.TensorProto.INT64, [len(names)], codes))
            nodes.insert(0, helper.make_node("Gather", [table, coded], [checked], f"unknown name in {value.name}"))
            nodes.insert(0, helper.make_node("LabelEncoder", [value.name], [coded], domain="ai.onnx.ml", **lookup))
            value.type.tensor_type.elem_type = onnx.TensorProto.STRING
    if any(port.categories for port in graph.ports.values()):
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    for value in model.graph.output:
        if value.name == "class" and graph.classes:
            _rename(model, "class", "class/index")
            encoded = [name.encode() for name in graph.classes]
            model.graph.initializer.append(
                helper.make_tensor("class/names", onnx.TensorProto.STRING, [len(encoded)], encoded)
            )
            nodes.append(helper.make_node("Gather", ["class/names", "class/index"], ["class"]))
            value.type.tensor_type.elem_type = onnx.TensorProto.STRING


def _rename(model: Any, old: str, new: str) -> None:
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]


def _session(runtime: Any, model: Any) -> Any:
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    with _explaining(runtime):
        return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


@contextlib.contextmanager
def _explaining(runtime: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no base class.
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(f"onnxruntime {runtime.__version__} cannot run this model: {reason}. {_ADVICE}") from None


def _symbolic_lengths() -> contextlib.AbstractContextManager[Any]:
    """Python's `len` must give an int, which would fix the batch size of any model that calls it on a tensor."""
    plain = len

    def length(item: Any) -> Any:
        is_free = isinstance(item, FakeTensor) and item.ndim and isinstance(item.shape[0], torch.SymInt)
        return item.shape[0] if is_free else plain(item)

    return mock.patch("builtins.len", length)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The exporter warns of its own internals, and prints the graph of a model that it fails on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
