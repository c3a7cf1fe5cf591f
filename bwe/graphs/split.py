"""An ONNX graph whose 2-D convolutions run in ncnn, and whose other nodes run in ONNX Runtime.

ncnn uses Winograd's algorithm, which needs a quarter of the multiplications of a 3×3 convolution.
All computation is in float32, so the outputs differ from ONNX Runtime's only by rounding.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import ncnn
import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from bwe.graphs.nodes import read_attributes, select_required_nodes
from bwe.graphs.runtime import OnnxGraph

_MIN_CONVOLUTIONS, _MIN_INPUT_CHANNELS = 4, 64  # A smaller trunk is as fast in ONNX Runtime.
_TILE_FRAMES = 2048
_PARAM_MAGIC = "7767517"
_FLOAT32_TAG = bytes(4)
type _NcnnLayer = tuple[str, list[str], list[str], str]
"""A layer's type, input blobs, output blobs and options."""


class SplitGraph:
    """A faster substitute for `OnnxGraph.run`, with the trunk in ncnn.

    The trunk is the first block of Conv, Relu and Add nodes.
    """

    def __init__(
        self, path: Path, model: onnx.ModelProto, output_name: str, trunk: list[NodeProto]
    ):
        self._trunk_input, trunk_tensors = trunk[0].input[0], {node.output[0] for node in trunk}
        other_nodes = [node for node in model.graph.node if trunk_tensors.isdisjoint(node.output)]
        self._trunk_outputs = sorted(
            trunk_tensors & {name for node in other_nodes for name in node.input}
        )
        self._pre_trunk_graph = OnnxGraph(
            path, model_bytes=_serialise_subgraph(model, other_nodes, [], self._trunk_input)
        )
        self._post_trunk_graph = OnnxGraph(
            path,
            model_bytes=_serialise_subgraph(model, other_nodes, self._trunk_outputs, output_name),
        )
        weights = _collect_weights(model.graph)
        self._net = _build_ncnn_net(trunk, self._trunk_outputs, weights)
        self._geometry = [_compute_geometry(trunk, weights, axis) for axis in (0, 1)]

    @classmethod
    def from_file(cls, path: Path, output_name: str) -> SplitGraph | None:
        """Return None if the graph cannot be split, or its trunk is too small to offset copying."""
        model = onnx.load(path, "protobuf", load_external_data=False)
        graph = model.graph
        # A subgraph has implicit inputs, and external weights may exceed protobuf's 2 GB limit.
        has_subgraph = any(
            attribute.HasField("g") for node in graph.node for attribute in node.attribute
        )
        if has_subgraph or any(tensor.external_data for tensor in graph.initializer):
            return None
        trunk, weights = _find_trunk(graph), _collect_weights(graph)
        kernel_shapes = (weights[node.input[1]].dims for node in trunk if node.op_type == "Conv")
        convolution_count = sum(
            dims[1] >= _MIN_INPUT_CHANNELS and dims[2:] == [3, 3] for dims in kernel_shapes
        )
        if convolution_count < _MIN_CONVOLUTIONS or any(output_name in n.output for n in trunk):
            return None
        return cls(path, model, output_name, trunk)

    def run(self, output_names: Sequence[str], feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        (images,) = self._pre_trunk_graph.run([self._trunk_input], feed)
        feature_maps = map(np.stack, zip(*map(self._run_trunk_tiled, images), strict=True))
        trunk_feed = dict(zip(self._trunk_outputs, feature_maps, strict=True))
        return self._post_trunk_graph.run(output_names, {**feed, **trunk_feed})

    def _run_trunk_tiled(self, image: np.ndarray) -> list[np.ndarray]:
        """Split the longer axis into overlapping tiles, since ncnn's buffers grow with its size."""
        axis = 1 + int(np.argmax(image.shape[1:]))
        length, (strides, context_frames) = image.shape[axis], self._geometry[axis - 1]
        alignment = math.lcm(*strides.values())
        tile_size, overlap = (
            math.ceil(frame_count / alignment) * alignment
            for frame_count in (_TILE_FRAMES, context_frames)
        )
        segments_by_output: dict[str, list[np.ndarray]] = {name: [] for name in self._trunk_outputs}
        for tile_start in range(0, length, tile_size):
            padded_start = max(tile_start - overlap, 0)
            padded_end = min(tile_start + tile_size + overlap, length)
            tile = image.take(range(padded_start, padded_end), axis)
            offset = tile_start - padded_start
            is_last = tile_start + tile_size >= length
            boundaries = [offset] if is_last else [offset, offset + tile_size]
            for name, feature_map in zip(segments_by_output, self._run_trunk(tile), strict=True):
                indices = [boundary // strides[name] for boundary in boundaries]
                segments_by_output[name].append(np.split(feature_map, indices, axis)[1])
        return [np.concatenate(segments, axis) for segments in segments_by_output.values()]

    def _run_trunk(self, image: np.ndarray) -> list[np.ndarray]:
        image = np.ascontiguousarray(image)  # `ncnn.Mat` references this memory.
        with self._net.create_extractor() as extractor:
            extractor.input("entry", ncnn.Mat(image).clone())
            results = [
                extractor.extract(f"exit{index}") for index in range(len(self._trunk_outputs))
            ]
            if any(status for status, _ in results):
                raise MemoryError
            return [np.array(result) for _, result in results]


def _collect_weights(graph: GraphProto) -> dict[str, TensorProto]:
    """Return the initialisers by name. Exporters alias duplicates through Identity nodes."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]]
    return weights


def _is_supported_convolution(node: NodeProto, weights: Mapping[str, TensorProto]) -> bool:
    if node.op_type != "Conv" or not all(name in weights for name in node.input[1:]):
        return False
    kernel, attributes = weights[node.input[1]], read_attributes(node)
    is_supported = (
        attributes.get("group", 1) == 1 and attributes.get("auto_pad", b"NOTSET") == b"NOTSET"
    )
    return is_supported and len(kernel.dims) == 4 and kernel.data_type == TensorProto.FLOAT


def _find_trunk(graph: GraphProto) -> list[NodeProto]:
    weights = _collect_weights(graph)
    trunk: list[NodeProto] = []
    available_maps: set[str] = set()
    for node in graph.node:
        is_convolution = _is_supported_convolution(node, weights)
        if is_convolution and not trunk:
            available_maps.add(node.input[0])
        is_supported = is_convolution or node.op_type in ("Relu", "Add")
        if is_supported and available_maps.issuperset(_list_input_maps(node)):
            trunk.append(node)
            available_maps.add(node.output[0])
    return trunk


def _compute_geometry(
    trunk: list[NodeProto], weights: Mapping[str, TensorProto], axis: int
) -> tuple[dict[str, int], int]:
    """Return each feature map's stride along `axis`, and the largest one-sided receptive field."""
    strides, contexts = {trunk[0].input[0]: 1}, {trunk[0].input[0]: 0}
    for node in trunk:
        stride = strides[node.input[0]]
        context = max(contexts[name] for name in _list_input_maps(node))
        if node.op_type == "Conv":
            attributes, kernel_size = read_attributes(node), weights[node.input[1]].dims[2 + axis]
            span = (kernel_size - 1) * attributes.get("dilations", [1, 1])[axis]
            pad_before = attributes.get("pads", [0] * 4)[axis]
            context += stride * max(pad_before, span - pad_before)
            stride *= attributes.get("strides", [1, 1])[axis]
        strides[node.output[0]], contexts[node.output[0]] = stride, context
    return strides, max(contexts.values())


def _list_input_maps(node: NodeProto) -> list[str]:
    return list(node.input[:1] if node.op_type == "Conv" else node.input)


def _serialise_subgraph(
    model: onnx.ModelProto, nodes: list[NodeProto], extra_inputs: list[str], output_name: str
) -> bytes:
    """Serialise the `nodes` that `output_name` depends on, with `extra_inputs` as graph inputs."""
    nodes = select_required_nodes(output_name, nodes)
    required_names = {output_name, *(name for node in nodes for name in node.input)}
    weights = [tensor for tensor in model.graph.initializer if tensor.name in required_names]
    inputs = [spec for spec in model.graph.input if spec.name in required_names]
    inputs += [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in extra_inputs
    ]
    graph = helper.make_graph(nodes, "part", inputs, [onnx.ValueInfoProto(name=output_name)])
    submodel = helper.make_model(
        graph,
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        functions=model.functions,
    )
    submodel.graph.initializer.extend(weights)
    return submodel.SerializeToString()


def _format_convolution_options(node: NodeProto, kernel: TensorProto) -> str:
    """Format ncnn's `id=value` options, in which the width precedes the height."""
    attributes = read_attributes(node)
    top, left, bottom, right = attributes.get("pads", [0] * 4)
    options = {0: kernel.dims[0], 5: int(len(node.input) > 2), 6: np.prod(kernel.dims)}
    options |= {4: left, 14: top, 15: right, 16: bottom}
    sizes = kernel.dims[2:], attributes.get("dilations", [1, 1]), attributes.get("strides", [1, 1])
    for option_id, (height, width) in enumerate(sizes, 1):
        options |= {option_id: width, 10 + option_id: height}
    return " ".join(f"{option_id}={value}" for option_id, value in options.items())


def _iterate_ncnn_layers(
    trunk: list[NodeProto], trunk_outputs: list[str], weights: Mapping[str, TensorProto]
) -> Iterator[_NcnnLayer]:
    """Yield the layers, each followed by a Split, since ncnn allows one consumer per blob."""
    consumer_counts = Counter(
        [*trunk_outputs, *(name for node in trunk for name in _list_input_maps(node))]
    )
    unconsumed_blobs: dict[str, list[str]] = {}

    def build_split_layer(name: str, blob: str) -> _NcnnLayer:
        unconsumed_blobs[name] = [
            f"{blob}.{i}" for i in range(consumer_counts[name] - (name in trunk_outputs))
        ]
        output_blobs = [f"exit{trunk_outputs.index(name)}"] if name in trunk_outputs else []
        return "Split", [blob], unconsumed_blobs[name] + output_blobs, ""

    yield "Input", [], ["entry"], ""
    yield build_split_layer(trunk[0].input[0], "entry")
    for index, node in enumerate(trunk):
        layer_type, options = {"Relu": "ReLU", "Add": "BinaryOp"}.get(node.op_type), ""
        if not layer_type:
            layer_type = "Convolution"
            options = _format_convolution_options(node, weights[node.input[1]])
        input_blobs = [unconsumed_blobs[name].pop() for name in _list_input_maps(node)]
        yield layer_type, input_blobs, [str(index)], options
        yield build_split_layer(node.output[0], str(index))


def _format_param_lines(layers: Sequence[_NcnnLayer]) -> Iterable[str]:
    yield _PARAM_MAGIC
    yield f"{len(layers)} {sum(len(outputs) for _, _, outputs, _ in layers)}"
    for index, (layer_type, inputs, outputs, options) in enumerate(layers):
        blobs = " ".join(inputs + outputs)
        yield f"{layer_type} layer{index} {len(inputs)} {len(outputs)} {blobs} {options}"


def _build_ncnn_net(
    trunk: list[NodeProto], trunk_outputs: list[str], weights: Mapping[str, TensorProto]
) -> ncnn.Net:
    net = ncnn.Net()
    net.opt.num_threads = 1
    net.opt.use_winograd63_convolution = False  # Its large tiles are slower with few mel bins.
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    layers = list(_iterate_ncnn_layers(trunk, trunk_outputs, weights))
    net.load_param_mem("\n".join(_format_param_lines(layers)))
    with tempfile.NamedTemporaryFile() as file:
        for node in (node for node in trunk if node.op_type == "Conv"):
            file.write(_FLOAT32_TAG)
            file.writelines(
                numpy_helper.to_array(weights[name]).tobytes() for name in node.input[1:]
            )
        file.flush()
        if net.load_model(file.name):
            raise MemoryError
    return net
