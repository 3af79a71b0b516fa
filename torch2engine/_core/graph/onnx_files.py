"""Reading ONNX models from any framework, and naming the cause where a file is not one."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ...errors import InputError, LoadError, brief
from ..arrays import DTYPES, FLOATS, StoredArray
from ..calls.spec import EngineSpec, TensorSpec
from ..storage.files import PathLike, as_path, explain_file, opened
from ..storage.spool import Spool
from ..storage.torch_files import torch_format
from .element_types import type_name
from .expansions.apply import expanded
from .expansions.catalog import PLUGIN_OPERATORS, RUNTIME_OPERATORS
from .graph import Graph
from .normalize import normalize

OLDEST_OPSET = 9
_LARGEST_CONSTANT = 16  # Smaller float initializers stay visible to the passes: they are scales, bounds and the like.
_NEWEST_IR = 11


def read_onnx(source: PathLike | onnx.ModelProto, *, as_written: bool = False, has_plugins: bool = False) -> Graph:
    """Reads an ONNX model. In its spec, dynamic axes have the file's names for them, or "" if they have none.

    Operators from outside the standard are expanded, except `as_written`, or for plugins if the caller has its own.
    """
    graph = _read(source)
    return graph if as_written else expanded(graph, {**RUNTIME_OPERATORS, **({} if has_plugins else PLUGIN_OPERATORS)})


def _read(source: PathLike | onnx.ModelProto) -> Graph:
    label = "The ONNX model" if isinstance(source, onnx.ModelProto) else str(source)
    proto = source if isinstance(source, onnx.ModelProto) else _parse(as_path(source))
    opset = next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), None)
    if opset is None and proto.opset_import and proto.graph.output:
        raise LoadError(f"{label} has only operators of {proto.opset_import[0].domain!r}, which TensorRT cannot run.")
    if opset is None or not proto.graph.output:
        raise LoadError(
            f"{label} has no opset or no outputs, so it is cut short or not a whole model. Export it again."
        )
    if opset < OLDEST_OPSET:
        with suppress(RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
            proto, opset = onnx.version_converter.convert_version(proto, OLDEST_OPSET), OLDEST_OPSET
    if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise LoadError(
            f"{label} is at opset {opset}, but {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} are supported. "
            "Export it again at one of those."
        )
    try:
        model = ir.from_proto(proto)
        if not isinstance(source, onnx.ModelProto):
            ir.external_data.set_base_dir(model.graph, _data_folder(model, as_path(source)))
        return _as_graph(model, opset, label)
    except (ir.serde.SerdeError, ValueError, TypeError, onnx.checker.ValidationError) as error:
        if isinstance(error, InputError):
            raise
        raise LoadError(f"{label} is not a valid ONNX model: {brief(str(error))}") from error


def _data_folder(model: ir.Model, path: Path) -> Path:
    """Where the external data is. A model hub's cache keeps it next to a link, and not next to the link's target."""
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    names = {tensor.location for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
    target = path.resolve().parent
    return target if all((target / name).is_file() for name in names) else path.absolute().parent


def _parse(path: Path) -> onnx.ModelProto:
    if kind := torch_format(path):
        raise LoadError(
            f"{path} is not an ONNX model: it is {kind}. `convert` and `torch2engine build` take one, "
            "if its name does not end in .onnx."
        )
    with opened(path) as file:
        if cause := explain_file(file):
            raise LoadError(f"{path} is not an ONNX model: it is {cause}")
        try:
            return onnx.load_model_from_string(file.read())
        except DecodeError:
            raise LoadError(f"{path} is cut short, damaged or not an ONNX model. Export or copy it again.") from None


def _as_graph(model: ir.Model, opset: int, label: str) -> Graph:
    graph, spool, weights = model.graph, Spool(), {}
    model.opset_imports.pop("ai.onnx", None)
    model.opset_imports[""] = opset
    # ONNX Runtime refuses IR versions newer than itself, though they only add element types.
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = min(model.ir_version, max(needed, _NEWEST_IR))
    for value in [value for value in graph.inputs if value.is_initializer()]:
        graph.inputs.remove(value)
    inputs = tuple(_spec(value, label, is_input=True) for value in graph.inputs)
    for part in model.graphs():
        for name, value in list(part.initializers.items()):
            assert value.const_value is not None
            tensor = _in_memory(value.const_value, label)
            is_weight = tensor.size > (_LARGEST_CONSTANT if tensor.dtype.is_floating_point() else 1 << 16)
            if part is graph and is_weight and type_name(tensor.dtype) in (*FLOATS, "int8", "uint8"):
                weights[name] = StoredArray.of(tensor.numpy(), spool)
                del graph.initializers[name]
                value.shape, value.type = ir.Shape(weights[name].shape), ir.TensorType(tensor.dtype)
                value.const_value = None
                graph.inputs.append(value)
            else:
                value.const_value = tensor
    for node in graph.all_nodes():
        if (node.domain, node.op_type) == ("", "RoiAlign") and "sampling_ratio" not in node.attributes:
            node.attributes["sampling_ratio"] = ir.AttrInt64("sampling_ratio", 0)  # TensorRT's parser would assume 1.
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, _in_memory(attribute.as_tensor(), label))
        for value in filter(None, node.inputs):
            if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
                raise ValueError(f"{node.op_type} node {node.name!r} reads {value.name!r}, which nothing produces")
    normalize(model, ())
    outputs = tuple(_spec(value, label, is_input=False) for value in graph.outputs)
    return Graph(onnx.ModelProto(), weights, EngineSpec(inputs, outputs)).edited(model)


def _in_memory(tensor: ir.TensorProtocol, label: str) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    where = f"{label} keeps its weights as external data in {str(tensor.location)!r}"
    if not tensor.base_dir:
        raise LoadError(f"{where}, which was not loaded with it. Pass the model's path instead.")
    path = Path(tensor.base_dir, tensor.location)
    if Path(tensor.location).is_absolute() or ".." in Path(tensor.location).parts:
        raise LoadError(f"{where}, which is outside its folder. ONNX does not allow that.")
    if not path.is_file():
        raise LoadError(f"{where}, which is missing. Copy that file next to it.")
    with opened(path) as file:
        if file.seek(0, 2) < (tensor.offset or 0) + tensor.nbytes:
            raise LoadError(f"{where}, which is {explain_file(file) or 'cut short. Copy it again.'}")
        file.seek(tensor.offset or 0)
        proto = onnx.TensorProto(name=tensor.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        proto.raw_data = file.read(tensor.nbytes)
    return ir.serde.deserialize_tensor(proto)


def _spec(value: ir.Value, label: str, is_input: bool) -> TensorSpec:
    assert value.name is not None
    dtype = type_name(value.type.dtype) if isinstance(value.type, ir.TensorType) and value.type.dtype else None
    if dtype not in DTYPES:
        raise InputError(f"{label} has {value.name!r} of type {value.type}, but engines take tensors of {DTYPES}.")
    if not is_input:
        return TensorSpec(value.name, dtype)
    if value.shape is None:
        raise InputError(f"{label} gives no rank for its input {value.name!r}. Export it again with a shape.")
    names = (size if isinstance(size, int) else str(size.value or "") for size in value.shape)
    return TensorSpec(value.name, dtype, tuple("" if size in (-1, "?", "-1", "None") else size for size in names))
