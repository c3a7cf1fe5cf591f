"""Other toolkits' ONNX models, each against that toolkit's front end."""

import kaldi_native_fbank as knf
import librosa
import numpy as np
import onnx
import pytest
import torch

from bwe.audio import Audio, write_audio
from bwe.commands.embed import embed_data_dir
from bwe.data.ark import read_embeddings
from bwe.embed.extractor import NoSpeechError
from bwe.errors import BweError
from bwe.forensic.comparer import Comparer
from bwe.models.load import load_extractor
from bwe.models.losses import FrozenExtractors
from bwe.recipe.corpora.demo import synthesise_clip

WEIGHTS = np.random.default_rng(0).normal(0, 0.1, (80, 16)).astype(np.float32)
HAMMING_16_BIT, POVEY_UNIT = ("hamming", 32768), ("povey", 1)


def run_reference_network(features):
    return np.maximum(features @ WEIGHTS, 0).mean(0)


def compute_cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.fixture
def write_model(tmp_path, write_onnx):
    def write_model(
        input_name="feats", outputs="float[B, 16] embs", extra_nodes="", metadata=None, conf=""
    ):
        text = f"""(float[B, T, 80] {input_name}) => ({outputs}) {{
            projected = MatMul({input_name}, weights)
            rectified = Relu(projected)
            embs = ReduceMean<axes = [1], keepdims = 0>(rectified)
            {extra_nodes}
        }}"""
        (tmp_path / "net.conf").write_text(conf.replace(" ", "\n"))
        return write_onnx(tmp_path / "net.onnx", text, metadata, weights=WEIGHTS)

    return write_model


def compute_kaldi_features(audio, window, scale):
    options = knf.FbankOptions()
    options.frame_opts.dither, options.frame_opts.window_type = 0, window
    options.frame_opts.samp_freq, options.mel_opts.num_bins = audio.rate, 80
    fbank = knf.OnlineFbank(options)
    fbank.accept_waveform(audio.rate, audio.samples * scale)
    fbank.input_finished()
    features = np.array([fbank.get_frame(n) for n in range(fbank.num_frames_ready)])
    return features - features.mean(0)


@pytest.mark.parametrize(
    ("model_options", "expected"),
    [
        ({"input_name": "feats"}, HAMMING_16_BIT),
        ({"input_name": "feature"}, POVEY_UNIT),
        (
            {"input_name": "x", "metadata": {"framework": "3d-speaker", "normalize_samples": "1"}},
            POVEY_UNIT,
        ),
        (
            {"input_name": "x", "metadata": {"framework": "wespeaker", "normalize_samples": "0"}},
            HAMMING_16_BIT,
        ),
        (
            {"input_name": "x", "conf": "--front-end=WeSpeaker --window-type=povey"},
            ("povey", 32768),
        ),
    ],
)
def test_filterbanks_match_toolkit_front_end(
    write_model, speech, narrowband_speech, model_options, expected
):
    extractor = load_extractor(write_model(**model_options), all_frames=True)
    for audio in (speech, narrowband_speech.resample(16000).quantise()):
        reference = run_reference_network(compute_kaldi_features(audio, *expected))
        np.testing.assert_allclose(extractor(audio), reference, atol=2e-3)
    assert f"a {expected[0]} window" in extractor.assumptions


@pytest.mark.parametrize(
    "model_options", [{"metadata": {"sample_rate": "8000"}}, {"conf": "--sample-frequency=8000"}]
)
def test_supports_8_khz_model(write_model, narrowband_speech, model_options):
    expected = run_reference_network(compute_kaldi_features(narrowband_speech, *HAMMING_16_BIT))
    extractor = load_extractor(write_model(**model_options), all_frames=True)
    np.testing.assert_allclose(extractor(narrowband_speech), expected, atol=2e-3)


@pytest.mark.parametrize("window_ms", [25, 20])
def test_nemo_model_receives_features_and_length(tmp_path, write_onnx, speech, window_ms):
    text = """(float[B, 80, T] audio_signal, int64[B] length) => (float[B, 16] logits, float[B, 16] embs) {
        transposed = Transpose<perm = [0, 2, 1]>(audio_signal)
        projected = MatMul(transposed, weights)
        rectified = Relu(projected)
        one = Constant<value = int64[1] {1}>()
        sums = ReduceSum<keepdims = 0>(rectified, one)
        count = Cast<to = 1>(length)
        embs = Div(sums, count)
        logits = Neg(embs)
    }"""  # noqa: E501
    sherpa_metadata = {
        "framework": "nemo",
        "window_size_ms": "20",
        "window_type": "hann",
        "feature_normalize_type": "per_feature",
    }
    metadata = sherpa_metadata if window_ms == 20 else None
    path = write_onnx(tmp_path / "net.onnx", text, metadata, weights=WEIGHTS)
    wave, size = torch.tensor(speech.samples), 16 * window_ms
    wave = torch.cat([wave[:1], wave[1:] - 0.97 * wave[:-1]])
    window = torch.hann_window(size, periodic=False)
    power = torch.stft(wave, 512, 160, size, window, return_complex=True).abs() ** 2
    mel = (torch.tensor(librosa.filters.mel(sr=16000, n_fft=512, n_mels=80)) @ power + 2**-24).log()
    features = ((mel.T - mel.mean(1)) / (mel.std(1) + 1e-5)).numpy()
    embedding = load_extractor(path, all_frames=True)(speech)
    np.testing.assert_allclose(embedding, run_reference_network(features), atol=1e-4)


@pytest.mark.parametrize("shape", ["B, T", "B, 1, T", "T"])
def test_waveform_model_receives_unit_range_samples(tmp_path, write_onnx, speech, shape):
    text = f"""(float[{shape}] wave) => (float[2] out) {{
        peak = ReduceMax<keepdims = 0>(wave)
        out = Mul(peak, weights)
    }}"""
    path = write_onnx(tmp_path / "net.onnx", text, weights=np.float32([1, 2]))
    embedding = load_extractor(path, all_frames=True)(speech)
    np.testing.assert_array_equal(embedding, speech.samples.max() * np.float32([1, 2]))


def test_external_weights_are_loaded_copied_and_part_of_identity(write_model, tmp_path, speech):
    expected = load_extractor(path := write_model())(speech)
    onnx.save(
        onnx.load(path), path, save_as_external_data=True, location="w.data", size_threshold=0
    )
    extractor = load_extractor(path)
    (copy := tmp_path / "copy").mkdir()
    extractor.save(copy)
    assert load_extractor(copy).identity == extractor.identity
    (tmp_path / "w.data").write_bytes((2 * WEIGHTS).tobytes())
    assert load_extractor(path).identity != extractor.identity
    np.testing.assert_array_equal(load_extractor(copy)(speech), expected)
    (tmp_path / "w.data").unlink()
    with pytest.raises(BweError, match="cannot be loaded"):
        load_extractor(path)


TWO_OUTPUTS = {
    "outputs": "float[B, 16] a, float[B, 16] b",
    "extra_nodes": "a = Neg(embs) b = Abs(embs)",
}


@pytest.mark.parametrize(
    ("model_options", "message"),
    [
        ({"input_name": "x"}, r"set --front-end=wespeaker, 3d-speaker or nemo in .*net\.conf"),
        (TWO_OUTPUTS, r"among the outputs a, b; set --output=NAME in .*net\.conf"),
        ({"outputs": "float[B, 16] logits", "extra_nodes": "logits = Neg(embs)"}, "--output=NAME"),
        ({"conf": "--output=emb"}, r"net\.conf:1: --output cannot be 'emb'; did you mean embs"),
        ({"conf": "--num-mel-bins=64"}, "does not match .*64 filterbanks"),
        ({"conf": "--front-end=waveform"}, "does not match the waveform front end"),
        ({"conf": "--window=povey"}, r"net\.conf:1: unknown option --window"),
        ({"metadata": {"feature_normalize_type": "all_features"}}, "metadata key feature_norm"),
    ],
)
def test_rejects_ambiguous_or_invalid_settings_with_hint(write_model, model_options, message):
    with pytest.raises(BweError, match=message):
        load_extractor(write_model(**model_options))


@pytest.mark.parametrize("front_end", ["wespeaker", "3d-speaker", "nemo"])
def test_frozen_extractor_matches_embedding_and_has_gradients(write_model, speech, front_end):
    path = write_model(conf=f"--front-end={front_end} --all-frames=true")
    waves = torch.tensor(speech.samples)[None].requires_grad_()
    ((_, embeddings),) = FrozenExtractors([path])(waves, [0])
    assert compute_cosine(embeddings[0].detach().numpy(), load_extractor(path)(speech)) > 0.9999
    embeddings[0, 0].backward()
    assert 0 < waves.grad.abs().sum() < torch.inf


def test_output_option_selects_graph_output(write_model, speech):
    expected = -load_extractor(write_model())(speech)
    extractor = load_extractor(write_model(**TWO_OUTPUTS, conf="--output=a"))
    np.testing.assert_array_equal(extractor(speech), expected)


@pytest.mark.parametrize("name", ["avg_model.pt", "embedding_model.ckpt", "titanet.nemo"])
def test_rejects_pytorch_checkpoint(tmp_path, name):
    (tmp_path / name).write_bytes(b"anything")
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(BweError, match=f"{name}: is a PyTorch checkpoint.*Export a checkpoint"):
            load_extractor(path)


def test_vad_removes_silence_and_ringing_unless_disabled(write_model):
    speech = synthesise_clip(4, 0, 0, 4)  # The VAD accepts this synthetic speaker.
    seconds = np.arange(160000) / 16000
    ringing = 0.1 * (np.sin(2765 * seconds) + np.sin(3016 * seconds)) * (seconds % 6 < 2)
    extractor = load_extractor(write_model())
    for padding in (0 * ringing, ringing):
        padding = padding.astype(np.float32)
        call = Audio(np.concatenate([padding, speech.samples, padding[::-1]]), 16000)
        vad_cosine, all_frames_cosine = (
            compute_cosine(e(call), extractor(speech))
            for e in (extractor, extractor.copy_without_vad())
        )
        assert vad_cosine > 0.99 > all_frames_cosine
        assert extractor.embed(call).speech_seconds == pytest.approx(4, abs=0.4)
        with pytest.raises(NoSpeechError):
            extractor(Audio(padding, 16000))
    adjacent = Audio(np.concatenate([padding[:32000], speech.samples, padding[:32000]]), 16000)
    assert extractor.embed(adjacent).speech_seconds == pytest.approx(4, abs=0.03)


def test_embed_keys_directory_by_relative_path(write_model, tmp_path, speech, run_command):
    quiet = Audio(speech.samples / 50, 16000).quantise()
    write_audio(tmp_path / "in/ann/1/a.flac", speech)
    write_audio(tmp_path / "in/b o,b.wav", quiet)
    options = ["--system", write_model("feature"), "--all-frames"]
    stderr = run_command(
        "bwe", "embed", *options, tmp_path / "in", tmp_path / "out"
    ).stderr.decode()
    assert "the 3d-speaker front end" in stderr
    keys, embeddings = read_embeddings(tmp_path / "out/xvector.scp")
    assert keys == ["ann/1/a.flac", "b%20o%2Cb.wav"]
    expected = [
        run_reference_network(compute_kaldi_features(audio, *POVEY_UNIT))
        for audio in (speech, quiet)
    ]
    np.testing.assert_allclose(embeddings, expected, atol=2e-3)


def test_callable_is_accepted_as_extractor(tmp_path, speech):
    def embed_samples(samples):
        return torch.tensor(samples[: len(samples) // 64 * 64]).view(-1, 64).std(0)

    write_audio(tmp_path / "in/a.wav", speech)
    embed_data_dir(embed_samples, tmp_path / "in", tmp_path / "out", all_frames=True)
    embeddings = read_embeddings(tmp_path / "out/xvector.scp")[1]
    np.testing.assert_allclose(embeddings, embed_samples(speech.samples)[None])
    clip = str(tmp_path / "in/a.wav")
    assert Comparer.load(embed_samples).compare(clip, [clip])[1][0].score == 1
