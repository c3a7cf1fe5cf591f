"""Accuracy on two-party calls, through the Python API, with 95% intervals over speakers.

real MODEL CALLS          CALLS has enrol/, dev/ and eval/ in stereo, eval_trials.txt and eval.rttm
simulated MODEL CALLS     CALLS has enrol/, mono/, stereo/, customer/ and calls.tsv
single MODEL SPEECH ENROL SPEECH is <speaker>/<session>/<clip>, and ENROL is <speaker>/<clip>
"""

import csv
import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import click
import numpy as np
from pyannote.core import Annotation, Segment, Timeline
from pyannote.database.util import load_rttm
from pyannote.metrics.diarization import DiarizationErrorRate

import bwe
from bwe.audio import Audio, list_audio_paths, read_audio, read_audio_channels
from bwe.audio.audio_channels import mix_audio_channels
from bwe.data.trials import Trials, read_trials
from bwe.metrics.detection import (
    REPLICATE_COUNT,
    DetectionResult,
    compute_error_rates,
    compute_interval,
    evaluate,
)
from bwe.models.speaker_model import AudioLike

type Matches = dict[tuple[str, str], bwe.Match]
"""Matches keyed by (speaker, call)."""
TEMP_DIRECTORY = tempfile.TemporaryDirectory()


def load_cached_model(system: str) -> bwe.SpeakerModel:
    """Load a model that caches its output per network input, since benchmarks reuse calls."""
    model = bwe.load_model(system)
    directory = click.get_current_context().obj / model.extractor.identity
    directory.mkdir(parents=True, exist_ok=True)
    run_network = model.extractor.vector

    def run_cached(frames: np.ndarray) -> np.ndarray:
        path = directory / f"{hashlib.sha256(frames.tobytes()).hexdigest()}.npy"
        if not path.exists():
            np.save(path, run_network(frames))
        return np.load(path)

    model.extractor.vector = run_cached  # type: ignore[method-assign]
    return model


def build_store(system: str, student: str | None, directory: Path) -> bwe.SpeakerStore:
    """Enrol the speakers in `directory` with `system`, then switch to `student` if specified."""
    store = bwe.SpeakerStore(Path(TEMP_DIRECTORY.name, "speakers.db"), load_cached_model(system))
    for speaker in sorted(directory.iterdir()):
        try:
            store.enrol_speaker(speaker.name, speaker)
        except bwe.EnrolmentError as error:
            print(f"enrolled without the check: {error}")
            store.enrol_speaker(speaker.name, speaker, check=False)
    return bwe.SpeakerStore(store.path, load_cached_model(student)) if student else store


def copy_store(store: bwe.SpeakerStore, name: str = "copy.db") -> bwe.SpeakerStore:
    return bwe.SpeakerStore(shutil.copy(store.path, store.path.with_name(name)), store.model)


def match_calls(store: bwe.SpeakerStore, calls: Mapping[str, AudioLike]) -> Matches:
    return {
        (str(match.speaker), name): match
        for name, call in calls.items()
        for match in store.identify_speakers(call, top=0)
    }


def get_scores(trials: Trials, matches: Matches) -> np.ndarray:
    scores = [matches[pair].score for pair in zip(trials.enrol, trials.test, strict=True)]
    return np.array([-99 if score is None else score for score in scores])


def format_metric(result: DetectionResult, name: str) -> str:
    low, high = compute_interval(result.replicates[name])
    return f"{result.values[name]:.2f} ({low:.2f}, {high:.2f})"


def format_eer_ratio(result: DetectionResult, reference: DetectionResult) -> str:
    ratios = (result.replicates["eer"] + 1e-9) / (reference.replicates["eer"] + 1e-9)
    ratio = (result.values["eer"] + 1e-9) / (reference.values["eer"] + 1e-9)
    return "{:.2f} ({:.2f}, {:.2f})".format(ratio, *compute_interval(ratios))


def format_rate(errors: Iterable[float], totals: Iterable[float], speakers: Iterable[str]) -> str:
    """Return sum(errors) / sum(totals) in percent, with a bootstrap over `speakers`."""
    labels = np.unique(list(speakers), return_inverse=True)[1]
    sums = np.array([np.bincount(labels, list(values)) for values in (errors, totals)])
    speaker_count, rng = sums.shape[1], np.random.default_rng(0)
    resamples = rng.integers(speaker_count, size=(REPLICATE_COUNT, speaker_count))
    low, high = compute_interval(100 * np.divide(*sums[:, resamples].sum(axis=2)))
    return f"{100 * np.divide(*sums.sum(axis=1)):.2f} ({low:.2f}, {high:.2f})"


@click.group(help=__doc__)
@click.option(
    "--cache",
    type=Path,
    default=TEMP_DIRECTORY.name,
    help="Directory that caches embeddings between runs. [default: a temporary one]",
)
@click.pass_context
def main(context: click.Context, cache: Path) -> None:
    context.obj = cache


@main.command()
@click.option("--student", help="Adapted model to score with after enrolment. [default: SYSTEM]")
@click.argument("system")
@click.argument("root", type=Path)
def real(system: str, student: str | None, root: Path) -> None:
    """Measure EER, decision errors and DER on real calls."""
    store = build_store(system, student, root / "enrol")
    trials = read_trials(root / "eval_trials.txt")
    references = load_rttm(root / "eval.rttm")
    speakers_by_call = {call: annotation.labels() for call, annotation in references.items()}
    speaker_by_id = {name: name for name in trials.enrol}
    speaker_by_id |= {call: names[-1] for call, names in speakers_by_call.items()}
    stereo: dict[str, dict[str, AudioLike]] = {
        split: {path.stem: path for path in list_audio_paths(root / split)}
        for split in ("dev", "eval")
    }
    mono: dict[str, dict[str, AudioLike]] = {
        split: {
            name: mix_audio_channels(read_audio_channels(str(path))).quantise()
            for name, path in calls.items()
        }
        for split, calls in stereo.items()
    }
    results = {}
    for layout, calls in (("stereo", stereo), ("mono", mono)):
        raw_scores = get_scores(trials, match_calls(store, calls["eval"]))
        raw_result = evaluate(trials, raw_scores, speaker_by_id)
        calibrated_store = copy_store(store)
        summary = calibrated_store.calibrate_threshold(calls["dev"].values())
        matches = match_calls(calibrated_store, calls["eval"])
        scores, name = get_scores(trials, matches), trials.enrol[0]
        threshold = calibrated_store.verify_speaker(name, calls["eval"][trials.test[0]]).threshold
        assert threshold is not None
        errors = compute_error_rates(trials, scores, threshold, speaker_by_id)
        results[layout] = raw_result, evaluate(trials, scores, speaker_by_id)
        print(f"{layout}: EER {format_metric(raw_result, 'eer')}, calibrated", end=" ")
        print(format_metric(results[layout][1], "eer"))
        print("  expected false accepts {:.2f} ({:.2f}, {:.2f})".format(*summary[:3]), end="; ")
        print(f"verify: false accepts {format_metric(errors, 'false_accept')}", end=", ")
        print(f"misses {format_metric(errors, 'miss')}")
        false_alarms = []
        accepted_pairs = {pair for pair, match in matches.items() if match.accepted}
        for call, names in speakers_by_call.items():
            impostor_store = copy_store(calibrated_store, "impostors.db")
            impostor_store.remove_speakers(*set(names) & set(trials.enrol))
            best_match = impostor_store.identify_speakers(calls["eval"][call])[0]
            false_alarms.append(bool(best_match.accepted))
        callers = [speaker_by_id[call] for call in speakers_by_call]
        false_alarm_rate = format_rate(false_alarms, np.ones(len(false_alarms)), callers)
        print(f"  identify: false alarms {false_alarm_rate}", end=", ")
        targets = trials.select_rows(trials.is_target)
        misses = [
            pair not in accepted_pairs for pair in zip(targets.enrol, targets.test, strict=True)
        ]
        print(f"misses {format_rate(misses, np.ones(len(misses)), targets.enrol)}")

        details, party_counts = [], []
        for call, audio in calls["eval"].items():
            hypothesis, actual_parties = Annotation(), store.model.diarise(audio)
            for index, party in enumerate(actual_parties):
                for turn in party.turns:
                    hypothesis[Segment(*turn), index] = index
            metric = DiarizationErrorRate(collar=0.5)  # 0.25 s on each side of a boundary.
            uem = Timeline([Segment(0, 1e5)])
            details.append(metric(references[call], hypothesis, uem=uem, detailed=True))
            party_counts.append(len(actual_parties))
        total_seconds = [row["total"] for row in details]
        error_seconds = [row["diarization error rate"] * row["total"] for row in details]
        callers = [speaker_by_id[call] for call in calls["eval"]]
        print(
            f"  DER {format_rate(error_seconds, total_seconds, callers)}; "
            f"calls by parties {np.bincount(party_counts)}"
        )
    ratios = map(format_eer_ratio, results["mono"], results["stereo"], strict=True)
    print("mono EER over stereo: {}, calibrated {}".format(*ratios))


@main.command()
@click.option("--student", help="Adapted model to score with after enrolment. [default: SYSTEM]")
@click.option(
    "--layouts",
    default="customer,mono,stereo",
    help="Subdirectories of ROOT to score. [default: customer,mono,stereo]",
)
@click.argument("system")
@click.argument("root", type=Path)
def simulated(system: str, student: str | None, layouts: str, root: Path) -> None:
    """Measure EER and decision errors on simulated calls.

    Each layout is calibrated on its own calls, without labels.
    """
    store = build_store(system, student, root / "enrol")
    with (root / "calls.tsv").open() as file:
        customers = {row["call"]: row["customer"] for row in csv.DictReader(file, delimiter="\t")}
    pairs = [(row.speaker, call) for row in store.list_speakers() for call in customers]
    enrol, test = zip(*pairs, strict=True)
    trials = Trials.from_pairs(enrol, test, [customers[call] == speaker for speaker, call in pairs])
    speaker_by_id, results = {name: name for name in enrol} | customers, {}
    for layout in layouts.split(","):
        calls = {call: root / layout / f"{call}.wav" for call in customers}
        calibrated_store = copy_store(store)
        calibrated_store.calibrate_threshold(calls.values())
        raw_scores, scores = (
            get_scores(trials, match_calls(s, calls)) for s in (store, calibrated_store)
        )
        results[layout] = [
            evaluate(trials, values, speaker_by_id) for values in (raw_scores, scores)
        ]
        threshold = calibrated_store.verify_speaker(enrol[0], calls[test[0]]).threshold
        assert threshold is not None
        errors = compute_error_rates(trials, scores, threshold, speaker_by_id)
        eers = (format_metric(result, "eer") for result in results[layout])
        ratios = map(format_eer_ratio, results[layout], results["customer"], strict=True)
        print("{}: EER {}, calibrated {}; over customer {}, {}".format(layout, *eers, *ratios))
        print(f"  false accepts {format_metric(errors, 'false_accept')}", end=", ")
        print(f"misses {format_metric(errors, 'miss')}")


@main.command()
@click.argument("system")
@click.argument("speech", type=Path)
@click.argument("enrolments", type=Path)
def single(system: str, speech: Path, enrolments: Path) -> None:
    """Check diarisation on single-speaker recordings."""
    model = load_cached_model(system)

    def concatenate_clips(session: Path) -> Audio:
        clips = [read_audio(path) for path in list_audio_paths(session)]
        return Audio(np.concatenate([clip.samples for clip in clips]), clips[0].rate)

    groups: dict[str, list[tuple[str, AudioLike]]] = {
        "clips": [(path.parts[-3], path) for path in list_audio_paths(speech)],
        "sessions": [
            (path.parent.name, concatenate_clips(path)) for path in sorted(speech.glob("*/*/"))
        ],
        "enrolments": [(path.parent.name, path) for path in list_audio_paths(enrolments)],
    }
    for name, recordings in groups.items():
        has_one_party = [len(model.diarise(audio)) == 1 for _, audio in recordings]
        speakers = [speaker for speaker, _ in recordings]
        rate = format_rate(has_one_party, np.ones(len(recordings)), speakers)
        print(f"{name}: one party in {sum(has_one_party)} of {len(recordings)}, {rate}")


if __name__ == "__main__":
    main()
