"""Whole cases: conditions, sets and the report."""

import hashlib
import json
import os
import shutil
import stat
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
from click.testing import CliRunner

from bwe.audio import Audio, encode_audio, read_audio, write_audio
from bwe.augment import Narrow, Speed
from bwe.cli import bwe
from bwe.data import DataDir
from bwe.embed.function import FunctionExtractor
from bwe.errors import BweError
from bwe.forensic.analyser import FileOptions
from bwe.forensic.comparer import Comparer
from bwe.forensic.condition import RecordingCondition
from bwe.forensic.notes import collect_notes
from bwe.forensic.recording import load_file
from bwe.forensic.sets import ClipSet
from bwe.forensic.shared_audio import NO_SPANS
from bwe.forensic.sources import list_set_sources
from bwe.forensic.speech import find_speech
from bwe.forensic.variants import SetVariant
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.training.weights import load_weights, save_weights

NOISE = np.random.default_rng(0).normal(0, 0.1, 48000).astype(np.float32)
RING = sum(np.sin(2 * np.pi * hz * np.arange(16000) / 16000) for hz in (440, 480)) / 10
NOT_SPEECH = {
    "silence": 0 * NOISE,
    "noise": NOISE,
    "modulated noise": NOISE * np.sin(np.arange(48000) / 2000) ** 2,
    "ringing": np.concatenate([RING, 0 * RING, RING]),
    "click": NOISE[:160],
}


def make_clip(speaker, session=0, clip=0, seconds=2):
    return synthesise_clip(speaker, session, clip, seconds)


def join_samples(*parts):
    return Audio(np.concatenate(parts).astype(np.float32), 16000)


def analyse_file(comparer, file):
    return comparer.analyser.analyse(load_file(file, 0), FileOptions(), NO_SPANS)


def run_compare(*args):
    return CliRunner().invoke(bwe, ["compare", *map(str, args)], catch_exceptions=False)


def test_shared_silence_and_ringing_do_not_change_scores(compare_pair):
    def pad_clip(audio):
        return join_samples(RING, np.zeros(48000), audio.samples, np.zeros(48000))

    pairs = (make_clip(0), make_clip(0, 1)), (make_clip(0), make_clip(5))
    target, nontarget = (compare_pair(*pair) for pair in pairs)
    assert target.llr > 0 > nontarget.llr
    for pair, clean in zip(pairs, (target, nontarget), strict=True):
        assert compare_pair(*map(pad_clip, pair)).score == pytest.approx(clean.score, abs=0.03)


DISTORTIONS = {
    "noise": lambda a: join_samples(a.samples + NOISE[:32000] * 3 * a.samples.std()),
    "low rate": lambda a: a.resample(11025),
    "tone": lambda a: join_samples(a.samples + np.sin(np.arange(32000) / 2) * a.samples.std()),
}


@pytest.mark.parametrize("name", DISTORTIONS)
def test_shared_distortion_gives_nontargets_no_high_ratio(comparer, save_audio, name):
    files = [save_audio(f"{n}.wav", DISTORTIONS[name](make_clip(n))) for n in range(6)]
    recordings = [analyse_file(comparer, file) for file in files]
    results = [comparer.rater.rate(a, [b])[0] for a, b in combinations(recordings, 2)]
    assert all(r.reason if r.llr is None else r.llr < np.log(10) for r in results)
    if name == "tone":
        assert [r.reason for r in results if "standard deviations" not in r.reason] == []
    else:  # Measurable distortions are simulated in the calibration.
        assert all(comparer.get_pairing(r) for r in results)
        assert all(v.condition != RecordingCondition() for r in results for v in r.variants)


def test_probe_withholds_ratios_that_a_shared_speed_inflates(
    embed_spectrum, calibration_directory, save_audio
):
    def embed_with_offset(samples):
        """All clips last 2 s, so only those at a higher speed get the offset."""
        return embed_spectrum(samples) + 2.0 * (len(samples) < 29000) * (-1) ** np.arange(119)

    comparer = Comparer.load(embed_with_offset, calibration=calibration_directory)
    files = [save_audio(f"{n}.wav", Speed(1.25)(make_clip(n))) for n in range(4)]
    for first, second in combinations([analyse_file(comparer, file) for file in files], 2):
        (result,) = comparer.rater.rate(first, [second])
        assert (result.unbounded_llr > 1, result.llr) == (True, None)
        assert "resemble speech with a raised pitch or speed" in result.reason


@pytest.mark.parametrize("name", NOT_SPEECH)
def test_rejects_file_without_speech(compare_pair, name):
    audio = join_samples(NOT_SPEECH[name])
    for pair, file in (((audio, make_clip(0)), "a"), ((make_clip(0), audio), "b")):
        with pytest.raises(BweError, match=f"{file}.wav: contains no speech"):
            compare_pair(*pair)


def test_set_matches_the_duration_of_the_case(comparer, compare_pair):
    too_short = compare_pair(make_clip(0, seconds=0.6), make_clip(0, 1))
    assert (too_short.llr, "a ratio needs 1.0 s" in too_short.reason) == (None, True)
    short = compare_pair(make_clip(0, seconds=1.2), make_clip(0, 1))
    durations = [np.median(clips.seconds) for clips in comparer.get_pairing(short).clips]
    assert sorted(durations) == pytest.approx([1, 2], abs=0.05)
    long, other = make_clip(0, seconds=6), make_clip(0, 1)
    thirds = [compare_pair(join_samples(x), other).score for x in np.split(long.samples, 3)]
    assert compare_pair(long, other).score == pytest.approx(np.mean(thirds), abs=0.02)


def test_directory_gets_the_mean_llr_of_its_files(comparer, save_audio):
    files = [save_audio(f"known/{n}.wav", make_clip(0, n)) for n in (1, 2)]
    save_audio("known/silent.wav", join_samples(NOT_SPEECH["silence"]))
    questioned, (result,) = comparer.compare(save_audio("a.wav", make_clip(0)), ["known"])
    file_results = comparer.compare("a.wav", files)[1]
    assert result.reference.file == "known"
    assert result.llr == pytest.approx(np.mean([r.llr for r in file_results]), abs=1e-4)
    notes = collect_notes(comparer, questioned, [result])
    assert any("silent.wav: gets no score" in note for note in notes)


def test_directory_of_two_speakers_gets_no_ratio(call_comparer, save_call):
    for name, turn in {"x": (1, 1), "y": (1, 2)}.items():
        save_call(f"known/{name}.wav", turn)
    assert call_comparer.compare(save_call("a.wav", (1, 0)), ["known"])[1][0].llr > np.log(10)
    save_call("known/z.wav", (5, 0))
    (result,) = call_comparer.compare("a.wav", ["known"])[1]
    assert [part.llr for part in (result, *result.parts)] == [None] * 4
    assert "known/z.wav against known/x.wav, known/y.wav" in result.reason


def test_copies_get_no_ratio(calibration_directory, compare_pair):
    member = read_audio(calibration_directory / "s3/1/0.wav")
    with pytest.raises(BweError, match=r"b\.wav: is in the calibration set .* s3/1/0\.wav"):
        compare_pair(make_clip(0), Narrow()(member))
    for copy in (Narrow()(make_clip(0)), join_samples(0.8 * make_clip(0).samples[3000:])):
        result = compare_pair(make_clip(0), copy)
        assert (result.llr, "one recording" in result.reason) == (None, True)
    assert compare_pair(make_clip(0), make_clip(0, 0, 1)).llr > 0


@pytest.mark.parametrize("layout", ["{0}/{1}.wav", "{0}/day/{1}.wav", "{0}/day/{1}/clip.wav"])
def test_detects_single_session_in_any_layout(comparer, save_audio, tmp_path, layout):
    for speaker, clip in product(range(2), range(2)):
        save_audio("set/" + layout.format(speaker, clip), make_clip(speaker, 0, clip, 1))
    sources = list_set_sources("calibration", tmp_path / "set", 0)
    assert ClipSet("calibration", "set", comparer.embedder, sources).survey.rows.has_one_session
    assert not comparer.sets["calibration"].survey.rows.has_one_session


def test_withholds_ratio_if_validation_fails(
    embed_spectrum, calibration_directory, compare_pair, tmp_path
):
    """The validation set's labels are wrong, so the calibration misleads there."""
    for speaker, session in product(range(3), range(2)):
        clip = make_clip(50 + (speaker + session) % 3)
        write_audio(tmp_path / f"second/v{speaker}/{session}/0.wav", clip)
    sets = {"calibration": calibration_directory, "validation": tmp_path / "second"}
    result = compare_pair(make_clip(0), make_clip(0, 1), Comparer.load(embed_spectrum, **sets))
    assert (result.llr, result.reason[:21]) == (None, "validation gives Cllr")
    with pytest.raises(BweError, match="shares the speaker s0"):
        Comparer.load(embed_spectrum, **sets | {"validation": calibration_directory})


def test_cache_is_private_and_follows_the_audio(
    embed_spectrum, calibration_directory, tmp_path, monkeypatch
):
    class CountingExtractor(FunctionExtractor):
        identity = "spectrum"

        def list_files(self):
            return [self.path]

        def vector(self, samples):
            self.call_count += 1
            return super().vector(samples)

    def count_embeddings():
        extractor = CountingExtractor(embed_spectrum)
        extractor.call_count = 0
        assert extractor.dim == 119  # This embeds a test input, which is not counted.
        extractor.call_count = 0
        clips = Comparer.load(extractor, calibration=directory).sets["calibration"]
        clips.get_embeddings(SetVariant(RecordingCondition()))
        return extractor.call_count

    def list_modes():
        return {stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache, ignore = tmp_path / "bwe/sets", shutil.ignore_patterns("s[2-9]")
    directory = shutil.copytree(calibration_directory, tmp_path / "set", ignore=ignore)
    assert (count_embeddings(), list_modes()) == (8, {0o700, 0o600})
    for path in (cache, *cache.iterdir()):  # As an earlier release left them.
        path.chmod(0o755)
    assert (count_embeddings(), list_modes()) == (0, {0o700, 0o600})
    before = (clip := directory / "s0/0/0.wav").stat()
    write_audio(clip, make_clip(99))
    os.utime(clip, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert count_embeddings() == 8


def test_json_and_report_of_a_case(work_dir, save_audio, tmp_path):
    names = [
        save_audio("<b>other.wav", make_clip(5, 1)),
        save_audio("silence.wav", join_samples(NOT_SPEECH["silence"])),
        save_audio("$call$.wav", Narrow("g711")(make_clip(0, 1)).resample(48000)),
        save_audio("./same.flac", make_clip(0, 0, 1)),
        save_audio("copy.flac", make_clip(0)),
    ]
    options = ["--system", work_dir, "--json", "--report", "case.html", "--case-id", "<i>7"]
    output = run_compare(*options, save_audio("a.wav", make_clip(0)), *names)
    rows = {row["file"]: row for row in json.loads(output.stdout)}
    assert (next(iter(rows)), next(reversed(rows))) == ("./same.flac", "silence.wav")
    assert rows["copy.flac"]["llr"] is None
    same, call = rows["./same.flac"], rows["$call$.wav"]
    assert same["llr"] > rows["<b>other.wav"]["llr"]
    assert same["log10_lr"] == pytest.approx(same["llr"] / np.log(10), abs=1e-4)
    assert [f for f in names if any("one recording" in n for n in rows[f]["notes"])] == names[-1:]
    assert call["pairing"] == ["wide", "telephone"]
    assert rows["silence.wav"]["score"] is rows["silence.wav"]["llr"] is None
    assert "no speech" in rows["silence.wav"]["reason"]
    page = (tmp_path / "case.html").read_text()
    for text in ("UNFIT FOR REAL SPEECH", "extended by neural", "Cllr"):
        assert text in output.stderr
        assert text in page
    for text in ("case &lt;i&gt;7", "H1, same", "H2, different", "bwe compare --system", "Tippett"):
        assert text in page
    for path in (tmp_path / "$call$.wav", work_dir / "exp/wide/model.safetensors"):
        assert hashlib.sha256(path.read_bytes()).hexdigest() in page
    assert "<b>other" not in page

    (swapped,) = Comparer.load(work_dir).compare("$call$.wav", ["a.wav"])[1]
    assert (swapped.score, swapped.llr) == pytest.approx((call["score"], call["llr"]), abs=2e-4)


def test_channel_and_method_options(work_dir, save_audio):
    call = Narrow("g711")(make_clip(0, 1))
    files = save_audio("a.wav", make_clip(0)), save_audio("call.wav", call)
    options = "--json", "--channel", "g726", "--method", "none"
    output = run_compare("--system", work_dir, *options, *files)
    wider, narrower = json.loads(output.stdout)[0]["conditions"]
    assert (wider[:8], narrower[:20]) == ("wideband", "telephone band, g726")
    assert "not extended" in output.stderr
    with pytest.raises(BweError, match="--channel"):
        Comparer.load(work_dir, channel="g711,landline")


def test_synthetic_system_gives_no_ratio_for_real_speech(comparer, save_audio):
    a, b = (analyse_file(comparer, save_audio(f"{n}.wav", make_clip(0, n))) for n in (0, 1))
    real = [replace(r, speech=r.speech._replace(is_synthetic=False)) for r in (a, b)]
    rater = replace(comparer.rater, is_synthetic=True)
    assert rater.rate(a, [b])[0].llr is not None
    assert "trained on synthetic speakers" in rater.rate(real[0], real[1:])[0].reason
    dispersed = np.convolve(make_clip(0).samples, NOISE[:160])  # Its pulses lose their zero phase.
    assert find_speech(make_clip(0)).is_synthetic
    assert not find_speech(join_samples(dispersed)).is_synthetic


def test_released_set_without_audio_serves_three_bands(repo_root, compare_pair):
    released = Comparer.load(repo_root / "tests/stored/874edf7/work")
    clips = make_clip(50), make_clip(51)
    for channel in (lambda audio: audio, Narrow(), Narrow("g711")):
        assert compare_pair(*map(channel, clips), released).llr is not None
    result = compare_pair(*(clip.resample(11025) for clip in clips), released)
    assert (result.llr, "is missing" in result.reason) == (None, True)


def test_released_set_keeps_its_extender_weights(repo_root, compare_pair, tmp_path):
    work_dir = shutil.copytree(repo_root / "tests/stored/874edf7/work", tmp_path / "old")
    options, digests = ["--neural-model="], ["f0991c3954a260cc88e8"]  # What 874edf7 shipped.
    for path in (work_dir / "exp/wide/compare").glob("*.safetensors"):
        arrays, metadata = load_weights(path, "vector set")
        metadata |= {"method": "neural", "options": options, "extender": [1, options, digests]}
        save_weights(path, "vector set", arrays, metadata)
    comparer = Comparer.load(work_dir)
    assert comparer.embedder.method == "neural_high"
    assert compare_pair(Narrow()(make_clip(50)), Narrow()(make_clip(51)), comparer).llr is not None


def test_model_uses_only_its_own_sets(work_dir, tmp_path, compare_pair):
    ignore = shutil.ignore_patterns("xv*")
    model = shutil.copytree(work_dir / "exp/wide", tmp_path / "m", ignore=ignore)
    shutil.copy(work_dir / "exp/narrow/model.safetensors", model)
    with pytest.raises(BweError, match="made with another extractor"):
        Comparer.load(model)
    shutil.rmtree(model / "compare")
    result = compare_pair(make_clip(0), make_clip(0, 1), Comparer.load(model / "model.safetensors"))
    assert (result.llr, "--calibration" in result.reason) == (None, True)


def test_piped_recording_gets_the_checksum_of_its_bytes():
    content = encode_audio(make_clip(0, seconds=1))  # It fits a pipe's buffer.
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as pipe:
        pipe.write(content)
    recording = load_file(f"/dev/fd/{reader}", 0).recording
    os.close(reader)
    assert recording.sha256 == hashlib.sha256(content).hexdigest()


def test_released_set_with_audio_serves_other_conditions(
    repo_root, tmp_path, save_audio, compare_pair
):
    def compare_with_entry(entry):
        clips = {f"synth000{s}-{d}": make_clip(s, d) for s, d in product(range(3, 10), range(3))}
        tables = {
            "wav.scp": {utt: entry.format(save_audio(f"{utt}.wav", c)) for utt, c in clips.items()},
            "utt2spk": {utt: utt[:-2] for utt in clips},
        }
        for split in ("dev", "train"):
            DataDir(tables).write(work_dir / "data" / split)
        pair = (make_clip(speaker).resample(11025) for speaker in (50, 51))
        return compare_pair(*pair, Comparer.load(work_dir))

    work_dir = shutil.copytree(repo_root / "tests/stored/874edf7/work", tmp_path / "old")
    assert compare_with_entry("{}").unbounded_llr is not None
    assert "is missing" in compare_with_entry("cat moved/{} |").reason
