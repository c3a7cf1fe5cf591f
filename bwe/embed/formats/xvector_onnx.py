"""ONNX export of an x-vector network, from (batch, frames, features) to (batch, dim)."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bwe.embed.networks.xvector import Layer, XVector


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def add_node(
        self, operator: str, *inputs: str | np.ndarray | float, **attributes: object
    ) -> str:
        """Append a node and return its output name. Numeric `inputs` become initialisers."""
        input_names = []
        for value in inputs:
            if not isinstance(value, str):
                array, value = np.asarray(value, np.float32), f"weight{len(self.weights)}"
                self.weights.append(numpy_helper.from_array(array, value))
            input_names.append(value)
        output_name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))  # type: ignore[arg-type]
        return output_name

    def add_layer(self, x: str, layer: Layer) -> str:
        """Append the nodes of `layer`. `x` names a tensor shaped (batch, channels, frames)."""
        tap_indices = np.subtract(layer.offsets, min(layer.offsets))
        dilation = math.gcd(*tap_indices.tolist()) or 1
        taps = layer.weight.reshape(len(layer.bias), len(tap_indices), -1)
        kernel = np.zeros((len(layer.bias), taps.shape[2], layer.span // dilation + 1))
        kernel[..., tap_indices // dilation] = taps.swapaxes(1, 2)
        x = self.add_node("Conv", x, kernel, layer.bias, dilations=[dilation])
        x = self.add_node("Relu", x) if layer.has_relu else x
        if layer.norm:
            mean, std = (part[:, None] for part in layer.norm)
            x = self.add_node("Div", self.add_node("Sub", x, mean), std)
        return x


def to_onnx(network: XVector) -> onnx.ModelProto:
    builder = _GraphBuilder()
    x = builder.add_node("Transpose", "feats", perm=[0, 2, 1])
    for layer in network.frame_layers:
        x = builder.add_layer(x, layer)
    mean = builder.add_node("ReduceMean", x, axes=[2])
    centred = builder.add_node("Sub", x, mean)
    variance = builder.add_node("ReduceMean", builder.add_node("Mul", centred, centred), axes=[2])
    std = builder.add_node("Sqrt", builder.add_node("Max", variance, network.variance_floor))
    x = builder.add_node("Concat", mean, std, axis=1)
    for layer in network.segment_layers:
        x = builder.add_layer(x, layer)
    nodes = [*builder.nodes, helper.make_node("Flatten", [x], ["embs"])]
    float_type = onnx.TensorProto.FLOAT
    feats = helper.make_tensor_value_info("feats", float_type, ["B", "T", network.input_dim])
    embs = helper.make_tensor_value_info("embs", float_type, ["B", None])
    return helper.make_model(
        helper.make_graph(nodes, "x-vector", [feats], [embs], builder.weights),
        ir_version=8,
        opset_imports=[helper.make_opsetid("", 17)],
    )
