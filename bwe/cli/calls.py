"""Commands for telephone calls: diarise, enrol, calibrate, verify, identify and speakers."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bwe.cli.common import SYSTEM_HELP, audio_channel_option, note
from bwe.errors import BweError
from bwe.util.progress import open_progress_bar, track_progress

if TYPE_CHECKING:
    from bwe.models.speaker_model import AudioLike
    from bwe.store.speaker_store import Match, SpeakerStore

_store_argument = click.argument("store_path", metavar="STORE", type=Path)
_json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the rows as a JSON list."
)
_system_option = click.option(
    "--system",
    type=Path,
    help="Speaker model in the store's embedding space, such as a student from `bwe adapt`. "
    "[default: the model recorded in STORE]",
)


def _open_store(path: Path, system: Path | None = None, *, create: bool = False) -> SpeakerStore:
    import bwe

    if not create:
        bwe.SpeakerStore(path)  # Raises if `path` is missing; with a model it would be created.
    model = bwe.load_model(system) if system else None
    if model and model.extractor.assumptions:
        note(model.extractor.assumptions)
    return bwe.SpeakerStore(path, model)


@click.command()
@click.option("--system", type=Path, required=True, help=SYSTEM_HELP)
@click.option(
    "--num-speakers",
    type=click.IntRange(1),
    metavar="N",
    help="Number of speakers in each recording. [default: estimated]",
)
@audio_channel_option
@click.argument("source", metavar="CALL_OR_DIRECTORY", type=Path)
@click.argument("output_directory", type=Path)
def diarise(
    system: Path, num_speakers: int | None, audio_channel: int, source: Path, output_directory: Path
) -> None:
    """Split recordings into speaker turns.

    Writes turns.rttm, and a Kaldi data dir with one segment per turn, to OUTPUT_DIRECTORY.

    \b
    Example: bwe diarise --system campplus.onnx calls diarised
    """
    from bwe.commands.diarise import write_diarisation

    with open_progress_bar("diarise") as progress:
        parties = write_diarisation(
            system,
            source,
            output_directory,
            note,
            progress,
            num_speakers=num_speakers or 0,
            audio_channel=audio_channel,
        )
    party_count, recording_count = sum(map(len, parties.values())), len(parties)
    click.echo(f"{output_directory}: {party_count} parties in {recording_count} recording(s)")


@click.command()
@click.option(
    "--system",
    type=Path,
    help=f"{SYSTEM_HELP} Required for a new store. [default: the model recorded in STORE]",
)
@click.option(
    "--speaker",
    metavar="NAME",
    help="Speaker to enrol the FILEs for. [default: each subdirectory's name]",
)
@click.option(
    "--no-check",
    is_flag=True,
    help="Skip the speaker checks: assume that each file contains only its speaker.",
)
@audio_channel_option
@_store_argument
@click.argument("sources", metavar="DIRECTORY | FILE...", nargs=-1, required=True)
def enrol(
    system: Path | None,
    speaker: str | None,
    no_check: bool,
    audio_channel: int,
    store_path: Path,
    sources: tuple[str, ...],
) -> None:
    """Enrol speakers in a store.

    STORE is a database file, which is created if missing. Each subdirectory of DIRECTORY is
    enrolled as one speaker; with --speaker, the FILEs are added to that speaker.

    A file with several speakers is rejected unless the speaker's other files identify the target
    speaker. Files whose speakers do not match are rejected too. The remaining files are enrolled,
    and the exit status is 1 if any was rejected.

    \b
    Example: bwe enrol --system campplus.onnx speakers.db enrolments
    """
    from bwe.store.enrolment import EnrolmentError
    from bwe.store.recordings import list_recordings, list_speaker_directories

    if speaker is None:
        paths_by_speaker = list_speaker_directories(sources)
    else:
        paths_by_speaker = {speaker: list_recordings(sources)}
    store = _open_store(store_path, system, create=True)
    enrolled_counts, problems = [], list[str]()
    with open_progress_bar("enrol") as progress:
        for name in track_progress(list(paths_by_speaker), progress):
            try:
                enrolled_count = store.enrol_speaker(
                    name, paths_by_speaker[name], audio_channel=audio_channel, check=not no_check
                )
            except EnrolmentError as error:
                enrolled_count = error.enrolled_count
                problems += error.problems
            enrolled_counts.append(enrolled_count)
    speaker_count = sum(map(bool, enrolled_counts))
    click.echo(f"{store_path}: added {sum(enrolled_counts)} file(s) of {speaker_count} speaker(s)")
    _raise_problems(problems, "were rejected")


def _raise_problems(problems: Sequence[str], description: str) -> None:
    if problems:
        raise BweError("\n  ".join([f"{len(problems)} file(s) {description}:", *problems]))


@click.command()
@_system_option
@click.option(
    "--false-accept-rate",
    type=float,
    default=1,
    show_default=True,
    metavar="PERCENT",
    help="Target percentage of impostor calls accepted: against one speaker for verify, and "
    "against all enrolled speakers for identify.",
)
@audio_channel_option
@_store_argument
@click.argument("calls", metavar="CALLS_DIRECTORY", nargs=-1, required=True)
def calibrate(
    system: Path | None,
    false_accept_rate: float,
    audio_channel: int,
    store_path: Path,
    calls: tuple[str, ...],
) -> None:
    """Set a store's decision thresholds from unlabelled calls.

    Estimates the centring mean, the score-normalisation cohort and the thresholds from in-domain
    calls, and saves them in STORE.

    \b
    Example: bwe calibrate speakers.db calls --false-accept-rate 1
    """
    store = _open_store(store_path, system)
    with open_progress_bar("calibrate") as progress:
        summary = store.calibrate_threshold(
            calls, false_accept_rate, audio_channel=audio_channel, progress=progress
        )
    click.echo(
        f"Calibrated on {summary.call_count} calls, with {summary.party_count} parties of about "
        f"{summary.speaker_count} speakers.\nExpected false-accept rate: "
        f"{summary.false_accept_rate:g}% (95% interval over speakers: "
        f"{summary.false_accept_low:.2g}% to {summary.false_accept_high:.2g}%)"
    )


@click.command()
@_system_option
@audio_channel_option
@_json_option
@_store_argument
@click.argument("name")
@click.argument("calls", metavar="CALL...", nargs=-1, required=True)
def verify(
    system: Path | None,
    audio_channel: int,
    as_json: bool,
    store_path: Path,
    name: str,
    calls: tuple[str, ...],
) -> None:
    """Decide whether an enrolled speaker is in each call.

    Prints the score, the threshold and the decision for speaker NAME of STORE against each CALL.

    \b
    Example: bwe verify speakers.db alice call.wav
    """
    store = _open_store(store_path, system)

    def match_call(call: AudioLike) -> list[Match]:
        return [store.verify_speaker(name, call, audio_channel=audio_channel)]

    _print_matches(calls, match_call, name, as_json)


@click.command()
@_system_option
@click.option(
    "--top",
    type=click.IntRange(0),
    default=5,
    show_default=True,
    metavar="N",
    help="Number of top-scoring speakers to list per call; 0 lists all.",
)
@audio_channel_option
@_json_option
@_store_argument
@click.argument("calls", metavar="CALL_OR_DIRECTORY...", nargs=-1, required=True)
def identify(
    system: Path | None,
    top: int,
    audio_channel: int,
    as_json: bool,
    store_path: Path,
    calls: tuple[str, ...],
) -> None:
    """Rank the enrolled speakers for each call.

    Prints the top-scoring speakers of STORE, each with a decision on whether it is in the call.

    \b
    Example: bwe identify speakers.db calls --top 3
    """
    store = _open_store(store_path, system)

    def match_call(call: AudioLike) -> list[Match]:
        return store.identify_speakers(call, top, audio_channel=audio_channel)

    _print_matches(calls, match_call, None, as_json)


def _print_matches(
    calls: Iterable[str],
    match_call: Callable[[AudioLike], list[Match]],
    speaker: str | None,
    as_json: bool,
) -> None:
    """Print the matches. An unreadable call gets a row with the reason, and raises at the end."""
    from bwe.models.speaker_model import AudioError
    from bwe.store.recordings import list_recordings
    from bwe.store.speaker_store import Match

    matches, problems = list[Match](), []
    with open_progress_bar("score") as progress:
        for call in track_progress(list_recordings(calls), progress):
            try:
                matches += match_call(call)
            except AudioError as error:
                problems.append(str(error))
                matches.append(Match(str(call), speaker, reason=str(error)))
    if as_json:
        click.echo(json.dumps(list(map(asdict, matches))))
    else:
        _print_table(matches)
    _raise_problems(problems, "could not be scored")


def _print_table(matches: Sequence[Match]) -> None:
    speaker_width = max(len("Speaker"), *(len(match.speaker or "") for match in matches))
    click.echo(
        f"{'Score':>7} {'Threshold':>9} Decision {'Speech':>7} {'Speaker':{speaker_width}} Call"
    )
    for match in matches:
        score, threshold = (
            "-" if value is None else f"{value:.2f}" for value in (match.score, match.threshold)
        )
        decision = {True: "accept", False: "reject", None: "none"}[match.accepted]
        click.echo(
            f"{score:>7} {threshold:>9} {decision:8} {match.speech_seconds:5.1f} s "
            f"{match.speaker or '-':{speaker_width}} {match.call}"
        )
    for reason in dict.fromkeys(match.reason for match in matches if match.reason):
        note(f"no decision: {reason}")


@click.group()
def speakers() -> None:
    """List or remove the speakers of a store.

    \b
    Example: bwe speakers list speakers.db
    """


@speakers.command("list")
@_json_option
@_store_argument
def list_speakers(as_json: bool, store_path: Path) -> None:
    """List the enrolled speakers.

    Prints each speaker's enrolment count, narrowband enrolment count and seconds of speech.

    \b
    Example: bwe speakers list speakers.db
    """
    rows = _open_store(store_path).list_speakers()
    if as_json:
        click.echo(json.dumps([row._asdict() for row in rows]))
        return
    click.echo("Enrolments Narrowband   Speech Speaker")
    for speaker, enrolment_count, narrowband_count, speech_seconds in rows:
        click.echo(f"{enrolment_count:10} {narrowband_count:10} {speech_seconds:6.1f} s {speaker}")


@speakers.command("remove")
@_store_argument
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def remove_speakers(store_path: Path, names: tuple[str, ...]) -> None:
    """Erase speakers and their embeddings from STORE.

    \b
    Example: bwe speakers remove speakers.db alice
    """
    _open_store(store_path).remove_speakers(*names)
    click.echo(f"{store_path}: removed {len(set(names))} speaker(s)")
