"""Which speech of a file is compared: one speaker's, without shared audio or echo."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from bwe.audio import Audio
from bwe.audio.segments import Segments
from bwe.augment import Narrow
from bwe.cli import bwe
from bwe.data.rttm import read_rttm
from bwe.diarisation.parties import Party, Turn
from bwe.errors import BweError
from bwe.forensic.comparer import Comparer
from bwe.forensic.recording import COMPARED, ECHO, SHARED
from bwe.forensic.shared_audio import FrameHashes, find_shared_audio
from bwe.forensic.speakers import SpeakerFinder
from bwe.forensic.speech import find_speech
from bwe.recipe.corpora.demo import synthesise_clip


def join_clips(*clips):
    return Audio(np.concatenate([clip.samples for clip in clips]), clips[0].rate)


def hash_frames(audio):
    return FrameHashes.from_speech(find_speech(audio).segments)


@pytest.mark.parametrize(("seed", "channel"), list(enumerate(["plain", "g711", "gsm"])))
def test_locates_shared_audio_after_a_channel(seed, channel):
    rng, prompt = np.random.default_rng(seed), synthesise_clip(9, 0, seed, 2)
    before, after = (synthesise_clip(n, 0, seed, rng.uniform(2, 4)) for n in (1, 2))
    first, second = (
        join_clips(before, prompt, after),
        join_clips(prompt, synthesise_clip(9, 1, 0, 3)),
    )
    in_first, in_second = find_shared_audio(
        hash_frames(first), hash_frames(Narrow(channel)(second))
    )
    for shared, start in ((in_first, before.duration_seconds), (in_second, 0)):
        ((low, high),) = shared.spans
        assert start - 0.5 < low <= start
        assert start + 2 <= high < start + 2.5


def test_other_clips_of_a_speaker_share_no_audio(speech):
    for clip in range(1, 9):
        shared = find_shared_audio(hash_frames(speech), hash_frames(synthesise_clip(0, 0, clip, 2)))
        assert [side.fraction for side in shared] == [0, 0]


def test_shared_prompt_is_excluded(call_comparer, save_call):
    turns = {"a": (1, 0), "same": (1, 1), "other": (5, 0)}
    files = [save_call(f"{name}.wav", (9, 0), (9, 1), turn) for name, turn in turns.items()]
    questioned, (same, other) = call_comparer.compare(files[0], files[1:])
    assert same.reference.file == "same.wav"
    assert same.llr > 2 > -2 > other.llr
    for recording in (questioned, same.reference, other.reference):
        assert recording.sum_seconds(SHARED) > 7.9
        assert recording.timeline[COMPARED].min() >= 8


def test_echo_of_the_other_audio_channel_is_excluded(comparer, save_audio):
    near, far = synthesise_clip(0, 0, 0, 2).samples, synthesise_clip(5, 0, 1, 6).samples
    left, right = np.concatenate([near, 0.1 * far]), np.concatenate([0 * near, far])
    soundfile.write("stereo.wav", np.column_stack([left, right]), 16000)
    files = [save_audio(f"{n}.wav", synthesise_clip(n, 1, 0, 2)) for n in (0, 5)]
    questioned, (same, other) = comparer.compare("stereo.wav", files, channels=(1, 0))
    assert (same.reference.file, same.llr > 0 > other.llr) == ("0.wav", True)
    assert questioned.sum_seconds(ECHO) > 5.8


@pytest.fixture
def run_compare(call_factory, tmp_path, monkeypatch):
    """Compare with a model that can diarise. It has no calibration set, so it gives only scores."""
    monkeypatch.chdir(tmp_path)
    call_factory.write_call(tmp_path / "call.wav", [1, 2])
    for speaker in (1, 2):
        call_factory.write_call(tmp_path / f"{speaker}.wav", [speaker], take=3)

    def run_compare(*args):
        args = ["compare", "--system", str(call_factory.teacher), "--json", *args]
        return json.loads(CliRunner().invoke(bwe, args, catch_exceptions=False).stdout)

    return run_compare


def test_two_speakers_are_listed_until_one_is_selected(run_compare, tmp_path):
    for row in run_compare("--report", "case.html", "call.wav", "1.wav", "2.wav"):
        assert row["score"] is row["llr"] is None
        assert "speaker 1 at 0.0–" in row["reason"]
        assert "--questioned-speaker" in row["reason"]
    assert "Timeline" in (tmp_path / "case.html").read_text()
    assert "--reference-speaker call.wav=" in run_compare("1.wav", "call.wav")[0]["reason"]
    for label in "12":
        best, _ = run_compare("--questioned-speaker", label, "call.wav", "1.wav", "2.wav")
        (swapped,) = run_compare(
            f"--reference-speaker=./call.wav={label}", best["file"], "call.wav"
        )
        assert (best["file"], best["score"]) == (f"{label}.wav", swapped["score"])


def test_uncertain_minor_speaker_is_excluded_without_a_selection(speech):
    def find_certainties(separation, *durations):
        parties = [Party(1, (Turn(0, 1),), s, True, None, 0, np.array([[0, 1]])) for s in durations]
        diariser = Mock(extractor=Mock(rate=16000))
        diariser.find_multiple_parties.return_value = parties, separation
        speakers = SpeakerFinder(diariser).find_speakers("a.wav", find_speech(speech).segments, 0)
        return [speaker.is_certain for speaker in speakers.values()]

    assert find_certainties(1.1, 2, 20) == [False, True]
    assert find_certainties(1.1, 8, 20) == find_certainties(2, 2, 20) == [True, True]
    assert find_certainties(2, 0.5, 20) == [True]


def test_rttm_replaces_diarisation_and_overlap_is_excluded(embed_spectrum, save_audio, tmp_path):
    turns = [("witness", 0, 2.5), ("officer", 2, 2)]
    lines = [f"SPEAKER call 1 {start} {n} <NA> <NA> {name} <NA> <NA>" for name, start, n in turns]
    (tmp_path / "turns.rttm").write_text("\ufeff;; comment\r\n" + "\r\n".join(lines))
    comparer = Comparer.load(embed_spectrum, rttm="turns.rttm")
    call = save_audio("call.wav", join_clips(*(synthesise_clip(n, 0, 0, 2) for n in (0, 5))))
    other = [save_audio("b.wav", synthesise_clip(5, 1, 0, 2))]
    assert "speaker officer at 2.0–4.0 s" in comparer.compare(call, other)[1][0].reason
    spans = comparer.compare(call, other, speakers={call: "officer"})[0].timeline[COMPARED]
    assert (spans.min(), spans.max()) == pytest.approx((2.5, 4), abs=0.05)
    with pytest.raises(BweError, match=r"call\.wav: has no speaker 'judge', only speaker witness"):
        comparer.compare(call, other, speakers={call: "judge"})
    with pytest.raises(BweError, match=r"c\.wav: has a selected speaker, but is not a file"):
        comparer.compare(call, other, speakers={"c.wav": "1"})
    with pytest.raises(BweError, match="names no file of the case"):
        comparer.compare(other[0], other)


@pytest.mark.parametrize("times", ["1,5 2", "1 -2", "nan 2", "1 inf", "1"])
def test_rejects_bad_rttm_line(tmp_path, times):
    (path := tmp_path / "a.rttm").write_text(f"\nSPEAKER a 1 {times} <NA> <NA> x <NA> <NA>")
    with pytest.raises(BweError, match=r"a\.rttm:2: cannot read"):
        read_rttm(path)


@pytest.mark.parametrize("seed", range(20))
def test_span_selection_matches_boolean_masks(seed):
    rng, audio = np.random.default_rng(seed), Audio(np.ones(100, np.float32), 10)
    segments = Segments(audio, np.sort(rng.choice(101, 6, replace=False)).reshape(-1, 2))
    spans = np.sort(rng.integers(120, size=(seed % 5, 2)))
    in_segments, in_spans = (
        np.array([any(a <= n < b for a, b in pairs) for n in range(100)])
        for pairs in (segments.spans, spans)
    )
    for invert in (False, True):
        actual = segments.select_seconds(spans / 10, invert=invert).mute_rest().samples
        np.testing.assert_array_equal(actual, in_segments & (in_spans != invert))
