"""Inspection of the nodes of an ONNX graph."""

from collections.abc import Sequence
from typing import Any

from onnx import NodeProto, helper


def read_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def select_required_nodes(output_name: str, nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Return the topologically sorted `nodes` that `output_name` depends on, in the same order."""
    required_names, required_nodes = {output_name}, []
    for node in reversed(nodes):
        if required_names.intersection(node.output):
            required_names.update(node.input)
            required_nodes.append(node)
    return required_nodes[::-1]
