"""Generation of the bundled ONNX graphs of `neural`, which take the weights as inputs.

One graph serves every width, so training never runs the exporter, which takes seconds. After a
change to `ExtenderNetwork`, run `python -m bwe.extend.neural.export`.
"""

import onnx
import torch

from bwe.extend.neural.network import ExtenderNetwork
from bwe.extend.neural.runtime import get_graph_path
from bwe.graphs.export import export_module

_WIDTH = 7  # Divides no fixed axis of the weights, which identifies the axes that depend on it.


class _FunctionalNetwork(torch.nn.Module):
    def __init__(self, network: ExtenderNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, samples: torch.Tensor, first_frame: torch.Tensor, weights: list[torch.Tensor]
    ) -> torch.Tensor:
        state = dict(zip(self.network.state_dict(), weights, strict=True))
        return torch.func.functional_call(self.network, state, (samples, first_frame))


def export_graph(has_low_band: bool) -> onnx.ModelProto:
    """Return the graph from `samples`, `first_frame` and the weights to `extended`."""
    network = ExtenderNetwork(_WIDTH, has_low_band)
    state = network.state_dict()
    weights = [tensor.clone() for tensor in state.values()]
    weight_axes = [
        {axis: f"width{n // _WIDTH}" for axis, n in enumerate(tensor.shape) if n % _WIDTH == 0}
        for tensor in weights
    ]
    model = export_module(
        _FunctionalNetwork(network).eval(),
        (torch.zeros(2, 16001), torch.tensor(0), weights),
        input_names=["samples", "first_frame", *state],
        output_names=["extended"],
        dynamic_shapes=({0: "clips", 1: "length"}, {}, weight_axes),
        opset_version=20,  # The first with a Gelu operator.
    )
    del model.graph.value_info[:]  # ONNX Runtime is 4% faster with shapes that it infers itself.
    return model


if __name__ == "__main__":
    for has_low_band in (False, True):
        graph = export_graph(has_low_band)
        onnx.save(graph, get_graph_path({spec.name for spec in graph.graph.input}))
