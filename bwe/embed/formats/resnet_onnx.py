"""ONNX export of the recipe's ResNets."""

import onnx

from bwe.embed.networks.resnet import Resnet
from bwe.graphs.export import export_module


def convert_resnet_to_onnx(module: Resnet, bin_count: int) -> onnx.ModelProto:
    """Export `module` with WeSpeaker's input and output names, `feats` and `embs`."""
    return export_module(
        module,
        (module.embedding.weight.new_zeros((2, 200, bin_count)),),
        input_names=["feats"],
        output_names=["embs"],
        dynamic_shapes=[{0: "B", 1: "T"}],
        opset_version=18,
    )
