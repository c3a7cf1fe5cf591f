"""An ONNX graph as a PyTorch module, so that its weights can be trained and exported again."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from bwe.errors import BweError
from bwe.graphs.nodes import read_attributes, select_required_nodes
from bwe.graphs.runtime import FINE_TUNED_KEY
from bwe.graphs.torch_ops import OPERATORS

_TRAINABLE_OPERATORS = ("Conv", "Gemm", "MatMul")
_ACTIVATION_OPERATORS = ("Relu", "LeakyRelu", "PRelu", "Gelu", "Elu", "HardSwish", "Clip")


class TorchConversionError(BweError):
    """The graph cannot be run in PyTorch."""


class _Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def _convert_tensor(proto: onnx.TensorProto) -> Tensor:
    array = numpy_helper.to_array(proto)
    return torch.tensor(array.astype(np.float32) if array.dtype == np.float16 else array)


def _convert_node(proto: onnx.NodeProto) -> _Node:
    attributes = {}
    for name, value in read_attributes(proto).items():
        if isinstance(value, onnx.TensorProto):
            value = _convert_tensor(value)
        attributes[name] = value.decode() if isinstance(value, bytes) else value
    if proto.op_type == "Split":
        attributes["num_outputs"] = len(proto.output)
    return _Node(proto.op_type, list(proto.input), list(proto.output), attributes)


class OnnxModule(nn.Module):
    """Computes one output. Weight matrices are trainable; biases and normalisation are frozen.

    Each parameter is a weight matrix divided by its per-row RMS. Exporters fold normalisation into
    the rows, so their scales differ by orders of magnitude, and a single learning rate would be
    too large for the small rows.
    """

    def __init__(self, path: Path, output_name: str) -> None:
        super().__init__()
        graph = onnx.load(path).graph
        self.path, self.output_name = path, output_name
        nodes = select_required_nodes(output_name, graph.node)  # Drops any classifier head.
        self._nodes = list(map(_convert_node, nodes))
        if unsupported_operators := sorted({node.op_type for node in nodes} - OPERATORS.keys()):
            raise TorchConversionError(
                f"{path}: uses {', '.join(unsupported_operators)}, which bwe cannot run in PyTorch"
            )
        self._constants = {proto.name: _convert_tensor(proto) for proto in graph.initializer}
        self._last_consumer = {name: node for node in self._nodes for name in node.inputs}
        self._scales = {}
        for name, output_axis in self._find_trainable_weights(nodes).items():
            matrix = self._constants[name]
            other_axes = [axis for axis in range(matrix.ndim) if axis != output_axis]
            row_rms = matrix.square().mean(other_axes, keepdim=True).sqrt()
            self._scales[name] = row_rms.clamp(min=1e-30)
        if not self._scales:
            raise TorchConversionError(f"{path}: has no layer with trainable weights")
        self.matrices = nn.ParameterList(
            self._constants.pop(name) / scale for name, scale in self._scales.items()
        )

    def _find_trainable_weights(self, nodes: list[onnx.NodeProto]) -> dict[str, int]:
        """Return each trainable matrix's output axis. Front-end layers before a Log are frozen."""
        log_outputs = [node.output[0] for node in nodes if node.op_type == "Log"]
        front_end_nodes = select_required_nodes(log_outputs[0], nodes) if log_outputs else []
        if any(node.op_type in _ACTIVATION_OPERATORS for node in front_end_nodes):
            front_end_nodes = []
        frozen_names = {name for node in front_end_nodes for name in node.input}
        return {
            name: 0 if node.operator == "Conv" or node.attributes.get("transB") else 1
            for node in self._nodes
            if node.operator in _TRAINABLE_OPERATORS
            and (name := node.inputs[1]) in self._constants.keys() - frozen_names
            and self._constants[name].ndim > 1
        }

    def _compute_weights(self) -> dict[str, Tensor]:
        pairs = zip(self._scales.items(), self.matrices, strict=True)
        return {name: matrix * scale for (name, scale), matrix in pairs}

    def _apply(self, fn: Any, recurse: bool = True) -> OnnxModule:
        """Make `to` move the float constants too. Integer constants are shapes, kept on the CPU."""
        for table in (self._constants, self._scales):
            table.update({name: fn(x) for name, x in table.items() if x.is_floating_point()})
        return super()._apply(fn, recurse)

    @property
    def activation_names(self) -> list[str]:
        """The names of the hidden layers' outputs, from first to last."""
        return [node.outputs[0] for node in self._nodes if node.operator in _ACTIVATION_OPERATORS]

    def forward(
        self, feed: Mapping[str, Tensor], extra_output_names: Collection[str] = ()
    ) -> list[Tensor]:
        """Return the graph output, followed by the tensors in `extra_output_names`."""
        values = self._constants | self._compute_weights() | dict(feed)
        device = next(iter(feed.values())).device
        for node in self._nodes:
            inputs = [values[name] if name else None for name in node.inputs]
            if device.type != "cpu" and any(x is not None and x.is_cuda for x in inputs):
                inputs = [x if x is None else x.to(device) for x in inputs]
            result = OPERATORS[node.operator](*inputs, **node.attributes)
            outputs = result if isinstance(result, tuple) else [result]
            values.update(zip(node.outputs, outputs, strict=False))
            for name in node.inputs:
                if self._last_consumer[name] is node and name not in extra_output_names:
                    values.pop(name, None)
        return [values[name] for name in (self.output_name, *extra_output_names)]

    def to_onnx(self) -> onnx.ModelProto:
        """Return the original graph with the current weights, and `FINE_TUNED_KEY` set."""
        model = onnx.load(self.path)
        weights = self._compute_weights()
        for proto in model.graph.initializer:
            if proto.name in weights:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
                array = weights[proto.name].detach().cpu().numpy().astype(dtype)
                proto.CopyFrom(numpy_helper.from_array(array, proto.name))
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, metadata | {FINE_TUNED_KEY: "true"})
        return model
