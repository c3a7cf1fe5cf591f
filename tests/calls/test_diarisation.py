import shutil
from itertools import product

import numpy as np
import pytest
import soundfile
from pyannote.core import Annotation, Segment, Timeline
from pyannote.database.util import load_rttm
from pyannote.metrics.diarization import DiarizationErrorRate
from sklearn.metrics.pairwise import cosine_similarity

import bwe
from bwe.audio import Audio
from bwe.audio.segments import Segments, fill_gaps, find_runs
from bwe.data import tools
from bwe.diarisation.clustering import Clusterer
from bwe.diarisation.resegmentation import decode_viterbi
from bwe.features.speech import detect_speech
from bwe.pipe.data_dirs import load_utterances


@pytest.fixture(scope="module")
def model(call_factory):
    return bwe.load_model(call_factory.teacher)


def build_annotation(turns):
    annotation = Annotation()
    for speaker, start, end in turns:
        annotation[Segment(start, end), speaker] = speaker
    return annotation


def compute_der(turns, hypothesis):
    if not isinstance(hypothesis, Annotation):
        hypothesis = build_annotation((n, *t) for n, p in enumerate(hypothesis) for t in p.turns)
    uem = Timeline([Segment(0, turns[-1][2] + 1)])
    return DiarizationErrorRate(collar=0.5)(build_annotation(turns), hypothesis, uem=uem)


@pytest.mark.parametrize("seed", range(20))
def test_segment_operations_match_sample_masks(seed):
    rng = np.random.default_rng(seed)
    first, second = (rng.random(40).repeat(5) < rng.random() for _ in range(2))
    segments = Segments(Audio(np.arange(200.0), 100), find_runs(first))
    intersection = segments.intersect(find_runs(second))
    np.testing.assert_array_equal(
        intersection.concatenate().samples, np.flatnonzero(first & second)
    )
    assert intersection.duration_seconds == pytest.approx((first & second).sum() / 100)
    text = "".join(map(str, first.astype(int)))
    expected = text.replace("1000001", "1111111").replace("1000001", "1111111")
    assert "".join(map(str, fill_gaps(first, 6).astype(int))) == expected


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_speech_detection_preserves_timing_and_embedding(tmp_path, pretrained_model, run_command):
    text = "My name is on the account, and I would like to order a new card for next week."
    run_command("espeak-ng", "-w", tmp_path / "speech.wav", text)
    samples, rate = soundfile.read(tmp_path / "speech.wav", dtype="float32")
    audio = Audio(np.pad(np.trim_zeros(samples), (3 * rate, 2 * rate)), rate)
    expected = pytest.approx((3, audio.duration_seconds - 2), abs=0.3)
    spans = detect_speech(audio).spans / rate
    assert (spans.min(), spans.max()) == expected
    model = bwe.load_model(pretrained_model)
    (party,) = model.diarise(audio, 1)
    assert (party.turns[0].start, party.turns[-1].end) == expected
    np.testing.assert_array_equal(party.embedding, model.extract_embedding(audio))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("speaker_count", [1, 2, 3, 4])
def test_clustering_is_invariant_to_scale_and_offset(speaker_count, seed):
    rng = np.random.default_rng(seed)
    expected = rng.permutation(np.arange(12 * speaker_count) % speaker_count)
    points = rng.normal(size=(speaker_count, 128))[expected] + rng.normal(size=(len(expected), 128))
    points = rng.uniform(0.01, 100) * (points + rng.uniform(0, 5) * rng.normal(size=128))
    labels = Clusterer(points, np.full(len(points), 1.5)).estimate_partition().labels
    np.testing.assert_array_equal(labels[:, None] == labels, expected[:, None] == expected)


@pytest.mark.parametrize("speakers", [[0], [1, 2], [3, 4, 5]])
def test_diarises_mono_call_with_unknown_speaker_count(call_factory, model, speakers):
    samples, turns = call_factory.build_call(speakers)
    parties = model.diarise((samples.sum(axis=1), 8000))
    assert len(parties) == len(speakers)
    assert compute_der(turns, parties) < 0.15
    clean_embeddings = np.array([model.extract_embedding((channel, 8000)) for channel in samples.T])
    cosines = cosine_similarity([party.embedding for party in parties], clean_embeddings)
    np.testing.assert_array_equal(cosines > 0.8, np.eye(len(speakers)))


@pytest.mark.parametrize("seed", range(10))
def test_viterbi_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    scores, costs = rng.normal(size=(6, 3)), rng.uniform(0, 2, 5)
    paths = map(np.array, product(range(3), repeat=6))
    expected = max(paths, key=lambda p: scores[range(6), p].sum() - costs @ (np.diff(p) != 0))
    np.testing.assert_array_equal(decode_viterbi(scores, costs), expected)


def test_finds_speaker_change_inside_window(call_factory, model):
    clips = [call_factory.synthesise_speech(1, 0, 6.7), call_factory.synthesise_speech(2, 0, 8.3)]
    # The nearest window edges are at 6.0 and 7.5 s.
    first, second = model.diarise((np.concatenate(clips), 8000), 2)
    assert (first.turns[-1].end, second.turns[0].start) == pytest.approx((6.7, 6.7), abs=0.3)


@pytest.mark.parametrize("is_stereo", [False, True])
@pytest.mark.parametrize("num_speakers", [1, 2, 3])
def test_num_speakers_sets_party_count(call_factory, model, num_speakers, is_stereo):
    samples = call_factory.build_call([1, 2])[0]
    audio = samples if is_stereo else samples.sum(axis=1), 8000
    assert len(model.diarise(audio, num_speakers)) == num_speakers


@pytest.mark.parametrize(("echo_db", "delay"), [(-20, 0), (-12, 2000), (-35, 800)])
def test_removes_echo_from_other_audio_channel(call_factory, model, echo_db, delay):
    samples, turns = call_factory.build_call([1, 2])
    echoed = samples + 10 ** (echo_db / 20) * np.roll(samples[:, ::-1], delay, axis=0)
    parties = model.diarise((echoed, 8000))
    assert [party.audio_channel for party in parties] == [1, 2]
    assert compute_der(turns, parties) < 0.15
    (caller,) = model.diarise((echoed, 8000), audio_channel=2)
    assert caller.turns == parties[1].turns


def test_keeps_overlapped_speech_and_merges_panned_copy(call_factory, model):
    samples, _ = call_factory.build_call([1, 2], turn_count=3)
    samples[: 4 * 8000, 1] += 0.5 * call_factory.synthesise_speech(2, 99)
    caller = model.diarise((samples, 8000), audio_channel=2)[0]
    assert sum(min(end, 4) - start for start, end in caller.turns if start < 4) > 2.5
    for gain in (0.9, 0.1):
        assert len(model.diarise((samples[:, :1] * [1, gain], 8000))) == 1


def test_rejects_invalid_input(call_factory, model):
    speech = call_factory.synthesise_speech(0, 0)
    assert model.diarise((np.zeros(8000), 8000)) == model.diarise((np.ones(3), 8000)) == []
    with pytest.raises(bwe.BweError, match="too little speech for --num-speakers 8"):
        model.diarise((speech, 8000), 8)
    with pytest.raises(bwe.BweError, match=r"\(2, 32000\); pass \(frames,\)"):
        model.diarise((np.stack([speech, speech]), 8000))
    with pytest.raises(bwe.BweError, match=r"ndarray; pass a path or \(samples"):
        model.diarise(speech)
    with pytest.raises(bwe.BweError, match="has 2 channels, and --audio-channel is 3"):
        model.diarise((call_factory.build_call([1, 2])[0], 8000), audio_channel=3)


def test_command_writes_rttm_and_data_dir(tmp_path, call_factory, run_command):
    call_factory.write_call(tmp_path / "calls/it's mono.wav", [1, 2])
    call_factory.write_call(tmp_path / "calls/stereo.flac", [1, 2], stereo=True)
    soundfile.write(tmp_path / "calls/silent.wav", np.zeros(8000), 8000)
    result = run_command(
        "bwe", "diarise", "--system", call_factory.teacher, "calls", "out", cwd=tmp_path
    )
    assert b"1 recording(s) have no speech or turns: silent" in result.stderr
    samples, turns = call_factory.build_call([1, 2])
    hypotheses = load_rttm(tmp_path / "out/turns.rttm")
    assert hypotheses.keys() == {"it's%20mono", "stereo"}
    assert all(compute_der(turns, hypothesis) < 0.15 for hypothesis in hypotheses.values())
    data = tools.validate(tmp_path / "out")
    assert len(data.spk2utt) == 4
    utt = data.spk2utt["stereo-2"][0]
    start, end = (round(8000 * float(time)) for time in data.tables["segments"][utt].split()[1:])
    actual = dict(load_utterances(data))[utt].samples
    np.testing.assert_allclose(actual, samples[start:end, 1], atol=1e-4)
