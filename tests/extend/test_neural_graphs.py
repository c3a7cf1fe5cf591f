"""The bundled ONNX graphs must match `ExtenderNetwork`.

After a change to the network, regenerate them with `python -m bwe.extend.neural.export`.
"""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from bwe.errors import BweError
from bwe.extend.neural.export import export_graph
from bwe.extend.neural.network import ExtenderNetwork
from bwe.extend.neural.runtime import get_graph_path, load_model
from bwe.extend.pretrained import WEIGHTS_DIRECTORY
from bwe.graphs.runtime import OnnxGraph
from bwe.training.loop import to_arrays
from bwe.training.weights import save_weights


def create_network(width, has_low_band):
    torch.manual_seed(0)
    network = ExtenderNetwork(width, has_low_band).eval()
    for tensor in network.state_dict().values():
        tensor.normal_(0, 0.1)
    return network


def create_samples(length):
    """Return noise whose second half is digital silence, which exposes a missing epsilon."""
    samples = np.random.default_rng(0).normal(0, 0.1, length).astype(np.float32)
    samples[length // 2 :] = 0
    return samples


@pytest.mark.parametrize("width", [5, 48])
@pytest.mark.parametrize("version", [1, 2])
def test_model_file_matches_pytorch(tmp_path, version, width):
    network, path = create_network(width, has_low_band=version == 2), tmp_path / "model"
    if version == 1:
        save_weights(path, "neural", to_arrays(network), {"width": width})
    else:
        network.save(path, {})
    for samples in map(create_samples, (1, 160, 161, 16000, 40001)):
        expected = network.extend_block(samples, 333)
        np.testing.assert_allclose(load_model(path)(samples, 333), expected, atol=1e-5)


def test_exporter_is_silent_and_keeps_epsilons(tmp_path, capfd):
    onnx.save(export_graph(has_low_band=False), path := tmp_path / "graph.onnx")
    assert capfd.readouterr() == ("", "")
    assert b"network.py" not in path.read_bytes()
    network, samples = create_network(12, has_low_band=False), create_samples(5000)
    feed = to_arrays(network) | {"samples": samples[None], "first_frame": np.array(3)}
    (actual,) = OnnxGraph(path, allow_gpu=False).run(["extended"], feed)
    np.testing.assert_allclose(actual[0], network.extend_block(samples, 3), atol=1e-5)


@pytest.mark.parametrize("has_low_band", [False, True])
def test_bundled_graph_has_no_source_paths(has_low_band):
    assert b".py" not in get_graph_path(create_network(5, has_low_band).state_dict()).read_bytes()


def test_bundled_files_total_less_than_10_mb():
    paths = WEIGHTS_DIRECTORY.parents[1].glob("*/weights/*")
    assert sum(path.stat().st_size for path in paths) < 10e6


def test_missing_weight_is_rejected(tmp_path):
    arrays = to_arrays(create_network(5, has_low_band=False))
    del arrays["last.bias"]
    save_weights(tmp_path / "model", "neural", arrays, {"width": 5})
    with pytest.raises(BweError, match="is damaged"):
        load_model(tmp_path / "model")


def test_neural_high_does_not_import_pytorch():
    call = "bwe.extend.extend(numpy.sin(numpy.arange(8000) ** 2) / 9, 8000, 'neural_high')"
    script = f"import sys, numpy, bwe.extend; {call}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
