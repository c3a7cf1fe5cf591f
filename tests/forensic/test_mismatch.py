"""Cases from another population or channel than the calibration set's."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from bwe.augment import Narrow
from bwe.forensic.analyser import FileOptions
from bwe.forensic.comparer import Comparer
from bwe.forensic.mismatch import estimate_tail_shift
from bwe.forensic.recording import load_file
from bwe.forensic.shared_audio import NO_SPANS
from bwe.forensic.variants import SetVariant
from bwe.recipe.corpora.demo import synthesise_clip


def analyse_file(comparer, file):
    return comparer.analyser.analyse(load_file(file, 0), FileOptions(), NO_SPANS)


def replace_embedding(recording, embedding):
    embedded = replace(recording.speech.against_narrowband, embeddings=embedding[None])
    return replace(recording, speech=recording.speech._replace(against_narrowband=embedded))


def test_references_reveal_a_shift_that_one_pair_cannot(call_comparer, save_call):
    """Each stranger's embedding is built to have a given score against the questioned one."""
    questioned, target = (
        analyse_file(call_comparer, save_call(f"{n}.wav", (1, n))) for n in (0, 1)
    )
    strangers, comparer = [target] * 16, call_comparer
    (alone,) = comparer.rater.rate(questioned, [target])
    calibration = comparer.get_pairing(alone).calibration
    embedding = questioned.speech.against_narrowband.embeddings[0]
    axes = np.linalg.qr(np.column_stack([embedding, np.eye(192, 16)]))[0].T[1:]

    def rate_target(shift):
        cosine = calibration.nontarget_mean + shift * calibration.nontarget_deviation
        embeddings = cosine * embedding / np.linalg.norm(embedding) + np.sqrt(1 - cosine**2) * axes
        others = map(replace_embedding, strangers, embeddings, strict=True)
        return comparer.rater.rate(questioned, [target, *others])[0]

    assert rate_target(0).llr == alone.llr > 0
    assert "so the set does not fit the case" in rate_target(2.7).reason
    rise = (1.5 - 2 * 1.25 / np.sqrt(17)) * calibration.nontarget_deviation
    expected = max(calibration(np.array([alone.score - rise]))[0], 0)
    assert rate_target(1.5).llr == pytest.approx(expected, abs=0.01)
    assert expected < alone.llr - 0.1


def test_many_files_of_the_questioned_speaker_are_no_shift(comparer, save_audio):
    files = [save_audio(f"{n}.wav", synthesise_clip(0, n, 0, 2)) for n in range(9)]
    questioned, *others = (analyse_file(comparer, file) for file in files)
    expected = [comparer.rater.rate(questioned, [other])[0].llr for other in others]
    assert [result.llr for result in comparer.rater.rate(questioned, others)] == expected


def test_two_calls_are_compared_in_one_band(comparer, compare_pair):
    first, second = (Narrow()(synthesise_clip(0, session, 0, 2)) for session in (0, 1))
    calls = compare_pair(first, Narrow("g711")(second))
    assert calls.bands == ("telephone", "telephone")
    assert comparer.get_pairing(calls).calibration.shift > 0
    mixed = compare_pair(first, synthesise_clip(0, 1, 0, 2))
    assert (mixed.bands, comparer.get_pairing(mixed).calibration.shift) == (("wide", "narrow"), 0)


def test_set_of_calls_is_used_as_recorded(embed_spectrum, save_audio, compare_pair):
    channels = [Narrow(name) for name in ("plain", "g711", "gsm")]
    for speaker, session in product(range(6), range(2)):
        call = channels[(speaker + session) % 3](synthesise_clip(speaker + 100, session, 0, 2))
        save_audio(f"calls/{speaker}/{session}/0.wav", call)
    comparer = Comparer.load(embed_spectrum, calibration="calls")
    clips = synthesise_clip(0, 0, 0, 2), synthesise_clip(0, 1, 0, 2)
    results = [
        compare_pair(a(clips[0]), b(clips[1]), comparer) for a, b in product(channels, repeat=2)
    ]
    channels_used = {v.condition.channel_label for result in results for v in result.variants}
    assert channels_used == {"telephone band, as recorded"}
    assert {comparer.get_pairing(result).calibration.shift for result in results} == {0}
    variant = SetVariant(replace(results[0].variants[0].condition, noise=None))
    embeddings = comparer.sets["calibration"].get_embeddings(variant).embeddings
    assert len(embeddings) == 12
    speech = load_file("calls/0/0/0.wav", 0).speech.concatenate()
    expected = embed_spectrum(speech.resample(16000).quantise().samples)
    np.testing.assert_allclose(embeddings[0], expected, atol=1e-4)


def test_adaptation_removes_an_offset_that_the_case_shares(
    embed_spectrum, calibration_directory, save_audio
):
    def embed_with_offset(samples):
        """The calls are louder than the calibration clips, so only they get the offset."""
        return embed_spectrum(samples) + 2.0 * (samples.std() > 0.1) * (-1) ** np.arange(119)

    def save_call(name, speaker, session=0):
        call = Narrow("g711")(synthesise_clip(speaker, session, 0, 2))
        return save_audio(name, call._replace(samples=call.samples * 0.12 / call.samples.std()))

    for speaker in range(16):
        save_call(f"calls/{speaker}.wav", 200 + speaker)
    files = [save_call(f"{n}.wav", *clip) for n, clip in enumerate([(0, 0), (0, 1), (5, 0)])]
    unadapted, adapted = (
        Comparer.load(
            embed_with_offset, calibration=calibration_directory, adaptation=directory
        ).compare(files[0], files[1:])[1]
        for directory in (None, "calls")
    )
    assert min(result.unbounded_llr for result in unadapted) > 1
    assert (adapted[0].reference.file, adapted[0].llr > 0 > adapted[1].llr) == ("1.wav", True)


def test_tail_shift_ignores_a_few_targets():
    rng = np.random.default_rng(0)
    scores = np.concatenate([rng.normal(1, 1.5, 20000), rng.normal(9, 1, 200)])
    expected = 1 + 2.33 * 0.5  # The 99th percentile of N(1, 1.5²), less that of N(0, 1).
    assert estimate_tail_shift(scores, rng.normal(size=20000)) == pytest.approx(expected, abs=0.15)
