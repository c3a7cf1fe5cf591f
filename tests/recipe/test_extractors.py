"""The i-vector, ResNet and Res2Net extractors, through the whole recipe."""

import json
import shutil

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from bwe.audio import Audio
from bwe.embed.networks.resnet import Resnet
from bwe.embed.training.network import apply_spec_augment
from bwe.features import Fbank, Mfcc, Normaliser
from bwe.forensic.comparer import Comparer
from bwe.models.load import load_extractor, load_plda_backend
from bwe.models.losses import FrozenExtractors
from bwe.recipe.plan.settings import Conf


def compute_expected_llr(system, clips, score):
    """Calibrate `score` by scikit-learn, on the scores of the system's calibration set.

    Return None if validation fails: with 3 speakers, that depends on how training rounds.
    """
    comparer = Comparer.load(system)
    _, (result,) = comparer.compare(str(clips[0]), [str(clips[1])])
    pairing = comparer.rater.backends.get_pairing(result.variants)
    if pairing.validation.cllr >= 1:
        return None
    # The fit uses both orders of a pair of clips, and `pairing.scores` has only one.
    backend = comparer.rater.backends._build_backend(result.variants)
    set_scores = backend.score_set(pairing.clips)
    scores, is_target = set_scores.values, set_scores.is_target
    inputs = (np.append(scores, score) - scores.mean()) / scores.std()
    inputs = np.column_stack([inputs, np.ones_like(inputs)])
    # A ridge of 1e-6 on the mean loss, offset included, bounds the fit of separable scores.
    regression = LogisticRegression(
        alpha=1e-6,
        class_weight="balanced",
        fit_intercept=False,
        solver="newton-cholesky",
        tol=1e-10,
    ).fit(inputs[:-1], is_target)
    shrinkage = 3 / (3 + 5)  # n / (n + 5), for n calibration speakers.
    llr = shrinkage * regression.decision_function(inputs[-1:])[0]
    assert pairing.calibration.bounds[1] <= np.log(3 + 1)  # There are 3 pairs of speakers.
    return np.clip(llr, *pairing.calibration.bounds)


@pytest.mark.parametrize("extractor_type", ["ivector", "resnet34", "se-res2net"])
def test_extractor_runs_every_condition_and_preserves_tdnn(
    tmp_path,
    work_dir,
    run_tiny_recipe,
    read_eer_table,
    write_conf_dir,
    run_command,
    speech,
    extractor_type,
):
    output_directory = shutil.copytree(work_dir, tmp_path / "work")
    conf_dir = write_conf_dir(
        bwe="--method=nbwe,lpas,shift", recipe="--adaptation-clips=16 --recentre=false"
    )
    run_tiny_recipe(output_directory, "--extractor", extractor_type, "--conf-dir", conf_dir)
    assert set("ABCDEFGHIJ") < read_eer_table(output_directory).keys()
    assert read_eer_table(output_directory)["J"]["extractor"] == extractor_type
    assert read_eer_table(output_directory)["J"]["eer"] < 38
    tdnn_paths = (
        directory / "exp/wide/model.safetensors" for directory in (output_directory, work_dir)
    )
    assert len({path.read_bytes() for path in tdnn_paths}) == 1
    clips = sorted(output_directory.glob("data/synthetic_voices/eval/synth0000/*/0.wav"))
    row = json.loads(
        run_command("bwe", "compare", "--json", "--system", output_directory, *clips).stdout
    )[0]
    assert any("is calibrated on" in note for note in row["notes"])
    expected_llr = compute_expected_llr(output_directory, clips, row["score"])
    assert row["llr"] == pytest.approx(expected_llr, abs=1e-3)  # The output has 4 decimals.
    if expected_llr is None:
        assert row["reason"].startswith("validation gives Cllr")
    else:
        assert row["reason"] is None
    if extractor_type != "ivector":
        exported = load_extractor(output_directory / f"exp/wide-{extractor_type}/model.onnx")
        np.testing.assert_allclose(
            exported(speech), load_extractor(output_directory)(speech), atol=1e-3
        )
        frozen_embedding = FrozenExtractors([output_directory])(
            torch.tensor(speech.samples)[None], [0]
        )[0][1][0].numpy()
        backend = load_plda_backend(output_directory)
        projected = (load_extractor(output_directory)(speech) - backend.mean) @ backend.lda[
            :, :-1
        ].T
        assert (
            frozen_embedding @ projected / np.linalg.norm(projected) > 0.8
        )  # No VAD in FrozenExtractors.


@pytest.mark.parametrize("extractor_type", ["resnet34", "se-res2net"])
def test_full_preset_matches_published_parameter_count(repo_root, extractor_type):
    settings = getattr(
        Conf.read([repo_root / "conf", repo_root / "conf/full"]), extractor_type.replace("-", "_")
    )
    network = Resnet(extractor_type, 80, settings)
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(8.5e6, rel=0.05)
    assert network(network.embedding.weight.new_ones((2, 37, 80))).shape == (2, 256)


def test_spec_augment_zeroes_one_time_span_and_one_feature_span():
    chunks = apply_spec_augment(np.ones((50, 100, 20)), 0.2, np.random.default_rng(0))
    frames, features = (~chunks.any(axis=2)).sum(axis=1), (~chunks.any(axis=1)).sum(axis=1)
    assert (frames.max(), features.max()) == (20, 4)
    np.testing.assert_array_equal(chunks.sum(axis=(1, 2)), (100 - frames) * (20 - features))


@pytest.mark.parametrize(("feature_class", "subtract"), [(Mfcc, "first"), (Fbank, "common")])
def test_level_normalisation_removes_gain_and_preserves_spectrum(speech, feature_class, subtract):
    compute_features, normaliser = feature_class(dither=0), Normaliser(subtract=subtract)
    original, louder = (
        normaliser(compute_features(Audio(speech.samples * g, 16000))) for g in (1, 4)
    )
    np.testing.assert_allclose(louder, original, atol=1e-3)
    unnormalised = compute_features(speech)
    np.testing.assert_allclose(
        original[:, 1] - original[:, 2], unnormalised[:, 1] - unnormalised[:, 2], atol=1e-4
    )
