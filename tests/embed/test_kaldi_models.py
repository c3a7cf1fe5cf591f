"""Import and export of Kaldi models, against nnet3-xvector-compute."""

import re
import shutil

import kaldi_io
import numpy as np
import pytest

from bwe.backend import Backend
from bwe.errors import BweError
from bwe.models.load import load_extractor, load_plda_backend
from bwe.models.locate import find_backend_directory

LAYERS = [((-2, -1, 0, 1, 2), 16), ((-2, 0, 2), 16), ((-3, 0, 3), 16), ((0,), 16), ((-1, 2), 20)]


def build_nnet3_config():
    lines, last, dim = ["input-node name=input dim=13"], "input", 13

    def add_node(name, source, component_type, options):
        lines.append(f"component name={name} type={component_type}Component {options}")
        lines.append(f"component-node name={name} component={name} input={source}")
        return name

    def add_block(name, source, in_dim, out_dim):
        sizes = f"input-dim={in_dim} output-dim={out_dim} max-change=0.75 l2-regularize=0.01"
        source = add_node(f"{name}.affine", source, "NaturalGradientAffine", sizes)
        size = f"dim={out_dim}"
        source = add_node(
            f"{name}.relu", source, "RectifiedLinear", f"{size} self-repair-scale=1e-5"
        )
        return add_node(f"{name}.batchnorm", source, "BatchNorm", f"{size} target-rms=0.5"), out_dim

    for index, (offsets, width) in enumerate(LAYERS, 1):
        taps = ", ".join(f"Offset({last}, {n})" if n else last for n in offsets)
        last, dim = add_block(f"tdnn{index}", f"Append({taps})", dim * len(offsets), width)
    last = add_node("drop", last, "GeneralDropout", "dim=20 dropout-proportion=0.2 continuous=true")
    last = add_node("stats", last, "StatisticsExtraction", "input-dim=20 include-variance=true")
    options = "input-dim=41 left-context=0 right-context=300 output-stddevs=true"
    last = add_node("pool", last, "StatisticsPooling", options)
    last, _ = add_block("tdnn6", f"Round({last}, 1)", 40, 12)
    last, _ = add_block("tdnn7", last, 12, 10)
    last = add_node("output.affine", last, "NaturalGradientAffine", "input-dim=10 output-dim=5")
    last = add_node("output.log-softmax", last, "LogSoftmax", "dim=5")
    return "\n".join([*lines, f"output-node name=output input={last}\n"])


@pytest.fixture(scope="module")
def kaldi_model_root(tmp_path_factory, run_command):
    """An unpacked text-format model, with random batch-norm statistics."""
    root, rng = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    nnet_directory = root / "exp/xvector_nnet_1a"
    nnet_directory.mkdir(parents=True)
    (root / "conf").mkdir()
    (root / "conf/mfcc.conf").write_text(
        "--frame-length=25 # the default\n--allow-downsample=true\n"
    )
    (root / "conf/vad.conf").write_text("--vad-energy-threshold=5.5\n")
    (nnet_directory / "nnet.config").write_text(build_nnet3_config())
    (nnet_directory / "max_chunk_size").write_text("300\n")
    run_command("nnet3-init", "--binary=false", "nnet.config", "final.raw", cwd=nnet_directory)

    def format_random_stats(match):
        mean, variance = (
            " ".join(map(str, rng.uniform(*span, len(match[1].split()))))
            for span in ((0, 0.3), (0.2, 2))
        )
        return f"<Count> 100 <StatsMean> [ {mean} ]\n<StatsVar> [ {variance} ]"

    text = (nnet_directory / "final.raw").read_text()
    empty_stats_pattern = r"<Count> 0 <StatsMean>\s+\[(.*)\]\s+<StatsVar>\s+\[.*\]"
    (nnet_directory / "final.raw").write_text(
        re.sub(empty_stats_pattern, format_random_stats, text)
    )
    return root


@pytest.fixture
def nnet_directory(kaldi_model_root, tmp_path):
    return shutil.copytree(kaldi_model_root, tmp_path / "model") / "exp/xvector_nnet_1a"


def assert_embeddings_match_kaldi(run_command, directory, network, model, tmp_path):
    rng = np.random.default_rng(0)
    clips = {f"c{n}": rng.normal(0, 3, (n, network.input_dim)).astype("f") for n in (18, 90, 610)}
    with (tmp_path / "in.ark").open("wb") as file:
        for key, frames in clips.items():
            kaldi_io.write_mat(file, frames, key)
    sizes = ["--min-chunk-size=25", f"--chunk-size={network.max_chunk}"]
    archives = f"ark:{tmp_path}/in.ark", f"ark:{tmp_path}/x.ark"
    run_command("nnet3-xvector-compute", *sizes, model, *archives, cwd=directory)
    expected = dict(kaldi_io.read_vec_flt_ark(str(tmp_path / "x.ark")))
    for key, frames in clips.items():
        np.testing.assert_allclose(network(frames), expected[key], atol=1e-3, rtol=0)


def test_exported_model_gives_same_embeddings_in_kaldi(work_dir, run_command, tmp_path):
    model = "nnet3-copy --nnet-config=extract.config final.raw - |"
    assert_embeddings_match_kaldi(
        run_command, work_dir / "exp/wide", load_extractor(work_dir).network, model, tmp_path
    )


@pytest.mark.parametrize("binary", ["true", "false"])
@pytest.mark.parametrize("node", ["tdnn6.affine", "tdnn7.relu"])
def test_imported_model_matches_kaldi_embeddings(
    nnet_directory, run_command, tmp_path, binary, node
):
    run_command("nnet3-copy", f"--binary={binary}", "final.raw", "final.raw", cwd=nnet_directory)
    unconfigured = load_extractor(nnet_directory.parents[1])
    (nnet_directory / "extract.config").write_text(f"output-node name=output input={node}\n")
    model = "nnet3-copy --nnet-config=extract.config final.raw - |"
    assert_embeddings_match_kaldi(
        run_command,
        nnet_directory,
        load_extractor(nnet_directory.parents[1]).network,
        model,
        tmp_path,
    )
    assert unconfigured.dim == 12


def test_finds_and_reads_text_format_backend(nnet_directory, work_dir, run_command):
    assert find_backend_directory(nnet_directory.parents[1]) is None
    (directory := nnet_directory.with_name("xvectors_train")).mkdir()
    for tool, name in {
        "copy-vector": "mean.vec",
        "copy-matrix": "transform.mat",
        "ivector-copy-plda": "plda",
    }.items():
        run_command(tool, "--binary=false", name, directory / name, cwd=work_dir / "exp/wide")
    reference, actual = (
        Backend.read(work_dir / "exp/wide"),
        load_plda_backend(nnet_directory.parents[1]),
    )
    embeddings = np.random.default_rng(0).normal(size=(5, 24))
    pairs = (np.arange(5), np.zeros(5, int))
    np.testing.assert_allclose(
        actual.score(embeddings, embeddings, pairs),
        reference.score(embeddings, embeddings, pairs),
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("../../conf/mfcc.conf", "--frame-length=25", "--num-ceps=20", "takes 13 features"),
        ("../../conf/mfcc.conf", "--frame-length=25", "--htk-compat=true", "mfcc.conf:1: only"),
        ("final.raw", "RectifiedLinearComponent", "TanhComponent", "cannot run a TanhComponent"),
        ("final.raw", "input=stats", "input=Sum(stats, drop)", "unsupported input descriptor"),
        ("final.raw", "input=stats", "input=pool", "lacks a node"),
        ("final.raw", "<Count> 100", "<Count> 0", "no statistics"),
        ("max_chunk_size", "300", "1000", "has pooling other than"),
    ],
)
def test_rejects_unsupported_models(nnet_directory, file, old, new, message):
    (nnet_directory / file).write_text((nnet_directory / file).read_text().replace(old, new))
    with pytest.raises(BweError, match=message):
        load_extractor(nnet_directory)


@pytest.mark.parametrize("binary", ["true", "false"])
def test_mutated_models_load_or_raise_bwe_error(nnet_directory, run_command, speech, binary):
    run_command("nnet3-copy", f"--binary={binary}", "final.raw", "final.raw", cwd=nnet_directory)
    original = (nnet_directory / "final.raw").read_bytes()
    rng = np.random.default_rng(0)
    rejected_count = 0
    token_ends = [match.end() for match in re.finditer(rb"[>=(]", original)]
    for iteration in range(150):
        offset = rng.choice(token_ends) + rng.integers(6)
        (nnet_directory / "final.raw").write_bytes(
            original[:offset] + (rng.bytes(4) + original[offset + 4 :]) * (iteration % 5 > 0)
        )
        try:
            with np.errstate(all="ignore"):
                assert np.isfinite(load_extractor(nnet_directory)(speech)).all()
        except BweError:
            rejected_count += 1
    assert 0 < rejected_count < 150
