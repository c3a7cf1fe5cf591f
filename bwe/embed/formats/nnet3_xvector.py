"""Conversion between an nnet3 graph and an `XVector`."""

import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from bwe.embed.formats.nnet3 import Component, Nnet3
from bwe.embed.networks.xvector import Layer, XVector
from bwe.errors import BweError

_AFFINE_TYPES = ("NaturalGradientAffine", "Affine", "FixedAffine", "Linear")
_IDENTITY_TYPES = ("NoOp", "GeneralDropout", "SpecAugmentTimeMask")  # No-ops at inference.
_POOLING_FIELDS = {"InputPeriod": 1, "NumLogCountFeatures": 0, "OutputStddevs": True}
_MAX_OFFSET = 1000
_TAP_PATTERN = r"Offset\(([\w.-]+),(-?\d{1,9})\)|([\w.-]+)"
_TOPOLOGY_HINT = (
    "only chains of affine, ReLU and batch-norm layers with one pooling layer are supported"
)
type _SplicedComponent = tuple[tuple[int, ...], Component]


def _parse_descriptor(descriptor: str) -> tuple[str, tuple[int, ...]]:
    """Return the single source node of an nnet3 descriptor, and its frame offsets."""
    text = re.sub(r"^Round\(([\w.-]+),1\)$", r"\1", re.sub(r"\s", "", descriptor))
    text = re.sub(r"^Append\((.*)\)$", r"\1", text)
    taps = re.findall(_TAP_PATTERN, text)
    sources = {offset_node or bare_node for offset_node, _, bare_node in taps}
    offsets = tuple(int(offset or 0) for _, offset, _ in taps)
    if re.sub(_TAP_PATTERN, "", text).strip(",") or len(sources) != 1:
        raise BweError(f"unsupported input descriptor {descriptor!r}; {_TOPOLOGY_HINT}")
    if max(map(abs, offsets)) > _MAX_OFFSET:
        raise BweError(
            f"the input descriptor {descriptor!r} has an offset above {_MAX_OFFSET} frames; "
            "check the graph"
        )
    return sources.pop(), offsets


def _list_components(nnet3: Nnet3) -> list[_SplicedComponent]:
    """Return `(offsets, component)` for each node from `input` to `output`."""
    nodes = {}
    for line in nnet3.nodes:
        fields = dict(re.findall(r"([\w-]+)=(.*?)(?=\s+[\w-]+=|\s*$)", line))
        nodes[fields.get("name")] = fields
    components: list[_SplicedComponent] = []
    name, _ = _parse_descriptor(nodes["output"]["input"])
    while name != "input":
        node = nodes.pop(name)  # Removed, so that a cycle raises KeyError.
        name, offsets = _parse_descriptor(node["input"])
        components.insert(0, (offsets, nnet3.components[node["component"]]))
    return components


def _build_layers(components: list[_SplicedComponent]) -> tuple[Layer, ...]:
    layers: list[Layer] = []
    for offsets, component in components:
        component_type, fields = component.component_type, component.fields
        is_unspliced = offsets == (0,)
        if component_type in _AFFINE_TYPES:
            weight = fields["Params" if component_type == "Linear" else "LinearParams"]
            bias = fields.get("BiasParams", np.zeros(len(weight), np.float32))
            layers.append(Layer(offsets, weight, bias))
        elif component_type == "RectifiedLinear" and is_unspliced and not layers[-1].norm:
            layers[-1] = replace(layers[-1], has_relu=True)
        elif component_type == "BatchNorm" and is_unspliced and not layers[-1].norm:
            if not fields["Count"] > 0:
                raise BweError("a batch-norm layer has no statistics; use a trained model")
            variance = np.maximum(fields["StatsVar"], 0) + np.float32(fields["Epsilon"])
            norm = fields["StatsMean"], np.sqrt(variance) / np.float32(fields["TargetRms"])
            layers[-1] = replace(layers[-1], norm=norm)
        elif component_type not in _IDENTITY_TYPES or not is_unspliced:
            raise BweError(
                f"cannot run a {component_type}Component at this position; {_TOPOLOGY_HINT}"
            )
    return tuple(layers)


def _validate_layers(network: XVector) -> None:
    frame_layers, segment_layers = network.frame_layers, network.segment_layers
    is_valid = all(layer.offsets == (0,) for layer in segment_layers)
    for layer in (*frame_layers, *segment_layers):
        unit_arrays = (layer.bias, *(layer.norm or ()))
        is_valid &= layer.weight.ndim == 2
        is_valid &= all(array.shape == layer.weight.shape[:1] for array in unit_arrays)
        is_valid &= all(np.isfinite(part).all() for part in (layer.weight, *unit_arrays))
        is_valid &= not layer.norm or bool((layer.norm[1] > 0).all())
    is_valid &= frame_layers[0].weight.shape[1] % len(frame_layers[0].offsets) == 0
    for previous, layer in pairwise((*frame_layers, *segment_layers)):
        input_count = 2 if layer is segment_layers[0] else len(layer.offsets)
        is_valid &= layer.weight.shape[1] == input_count * len(previous.bias)
    if not is_valid:
        raise BweError("has layers with mismatched shapes or NaN values; copy the model again")


def from_nnet3(nnet3: Nnet3, min_chunk: int, max_chunk: int) -> XVector:
    """Convert the graph up to its `output` node.

    If that node is a softmax, the network ends at the first segment layer instead.
    """
    try:
        components = _list_components(nnet3)
        component_types = [component.component_type for _, component in components]
        if "StatisticsPooling" not in component_types:
            raise BweError(f"has no statistics pooling; {_TOPOLOGY_HINT}")
        pooling_index = component_types.index("StatisticsPooling")
        pooling_fields = components[pooling_index][1].fields
        if (
            component_types[pooling_index - 1] != "StatisticsExtraction"
            or any(pooling_fields[name] != value for name, value in _POOLING_FIELDS.items())
            or not pooling_fields["RightContext"] >= max_chunk - 1
        ):
            raise BweError(
                "has pooling other than the mean and standard deviation of a full chunk; "
                f"{_TOPOLOGY_HINT}"
            )
        segment_components = components[pooling_index + 1 :]
        if component_types[-1] == "LogSoftmax":
            segment_components = segment_components[:1]
        frame_layers = _build_layers(components[: pooling_index - 1])
        effective_min_chunk = max(min_chunk, 1 + sum(layer.span for layer in frame_layers))
        network = XVector(
            frame_layers,
            _build_layers(segment_components),
            float(pooling_fields["VarianceFloor"]),
            effective_min_chunk,
            max_chunk,
        )
        _validate_layers(network)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise BweError(
            f"lacks a node or a field that its graph needs ({error}); {_TOPOLOGY_HINT}"
        ) from None
    return network


def to_nnet3(network: XVector) -> Nnet3:
    """Convert `network`, with the node names of Kaldi's recipe. `output` is the embedding."""
    nodes, components = [f"input-node name=input dim={network.input_dim}"], {}

    def add_component(name: str, source: str, component_type: str, **fields: Any) -> str:
        nodes.append(f"component-node name={name} component={name} input={source}")
        components[name] = Component(component_type, fields)
        return name

    last_node = "input"
    for layer_index, layer in enumerate((*network.frame_layers, *network.segment_layers), 1):
        name, dim, empty = f"tdnn{layer_index}", len(layer.bias), np.zeros(0)
        if layer is network.segment_layers[0]:
            pooled_dim, right_context = layer.weight.shape[1], network.max_chunk
            last_node = add_component(
                f"stats-extraction-0-{right_context}",
                last_node,
                "StatisticsExtraction",
                InputDim=pooled_dim // 2,
                InputPeriod=1,
                OutputPeriod=1,
                IncludeVarinance=True,
            )
            last_node = add_component(
                f"stats-pooling-0-{right_context}",
                last_node,
                "StatisticsPooling",
                InputDim=pooled_dim + 1,
                InputPeriod=1,
                LeftContext=0,
                RightContext=right_context,
                NumLogCountFeatures=0,
                OutputStddevs=True,
                VarianceFloor=network.variance_floor,
            )
            last_node = f"Round({last_node}, 1)"
        taps = [
            f"Offset({last_node}, {offset})" if offset else last_node for offset in layer.offsets
        ]
        last_node = add_component(
            f"{name}.affine",
            f"Append({', '.join(taps)})" if taps[1:] else taps[0],
            "NaturalGradientAffine",
            LearningRate=0.001,
            LinearParams=layer.weight,
            BiasParams=layer.bias,
            RankIn=20,
            RankOut=80,
            UpdatePeriod=4,
            NumSamplesHistory=2000.0,
            Alpha=4.0,
        )
        if layer.has_relu:
            last_node = add_component(
                f"{name}.relu",
                last_node,
                "RectifiedLinear",
                Dim=dim,
                ValueAvg=empty,
                DerivAvg=empty,
                Count=np.float64(0),
            )
        if layer.norm:  # The standard deviation already includes epsilon.
            last_node = add_component(
                f"{name}.batchnorm",
                last_node,
                "BatchNorm",
                Dim=dim,
                BlockDim=dim,
                Epsilon=1e-20,
                TargetRms=1.0,
                TestMode=True,
                Count=np.float64(1),
                StatsMean=layer.norm[0],
                StatsVar=layer.norm[1] ** 2,
            )
    nodes.append(f"output-node name=output input={last_node} objective=linear")
    return Nnet3(nodes, components)
