"""`bwe metrics` and `bwe quality`."""

import json
import math
from pathlib import Path

import click

from bwe.cli.common import audio_channel_option, note
from bwe.errors import BweError
from bwe.util.progress import open_progress_bar

_json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the metrics as one JSON object."
)


@click.command()
@click.argument("trials", type=Path)
@click.argument("scores", type=Path, required=False)
@click.argument("other_scores_path", metavar="[OTHER_SCORES]", type=Path, required=False)
@click.option(
    "--utt2spk",
    type=Path,
    help="Speaker labels for the bootstrap. [default: inferred from the target trials]",
)
@click.option(
    "--threshold",
    "thresholds",
    type=float,
    multiple=True,
    help="Decision threshold, in score units, at which to count misses and false accepts. "
    "Repeat it for OTHER_SCORES. [default: each system's threshold for 1% false accepts]",
)
@_json_option
def metrics(
    trials: Path,
    scores: Path | None,
    other_scores_path: Path | None,
    utt2spk: Path | None,
    thresholds: tuple[float, ...],
    as_json: bool,
) -> None:
    """Compute EER, minDCF, Cllr and thresholds from scores.

    The 95% confidence intervals come from a bootstrap over speakers.

    TRIALS has lines of `enrol test target|nontarget`, and SCORES of `enrol test score`, in any
    order. The formats of VoxCeleb, WeSpeaker, 3D-Speaker, SpeechBrain, NIST and pandas are also
    read. SCORES may be omitted if TRIALS has both labels and scores. Cllr and actDCF assume that
    scores are natural-log LLRs.

    OTHER_SCORES are evaluated at their own threshold, and compared by a paired bootstrap.

    \b
    Example: bwe metrics work/demo/data/eval/trials work/demo/exp/scores/J/eval.scores
    """
    from bwe.data import read_table
    from bwe.data.trials import read_scores, read_trials
    from bwe.metrics.summary import format_summary, list_trial_cautions, summarise

    trial_list = read_trials(trials)
    speakers = read_table(utt2spk, "<utterance> <speaker>") if utt2spk else None
    if speakers is not None and (unlabelled_ids := set(trial_list.ids) - speakers.keys()):
        raise BweError(f"{utt2spk}: has no line for {min(unlabelled_ids)!r} of {trials}; add one")
    for threshold in thresholds:
        if not math.isfinite(threshold):
            raise BweError(f"--threshold cannot be {threshold}; pass a finite score, such as 0.35")
    first_scores = read_scores(scores or trials, trial_list)
    if not scores and (first_scores == trial_list.is_target).all():
        raise BweError(f"{trials}: has labels and no scores; pass SCORES too")
    second_scores = read_scores(other_scores_path, trial_list) if other_scores_path else None
    summary = summarise(trial_list, first_scores, second_scores, speakers, thresholds or None, note)
    if (utt2session := trials.with_name("utt2session")).is_file():
        sessions = read_table(utt2session)
    else:  # As in VoxCeleb's <speaker>/<session>/<clip>.
        sessions = {
            name: name.rpartition("/")[0] for name in trial_list.ids if name.count("/") == 2
        }
    for caution in list_trial_cautions(trial_list, speakers, sessions):
        note(caution)
    if as_json:
        # JSON has no infinity, so it becomes null.
        click.echo(json.dumps(json.loads(json.dumps(summary), parse_constant=lambda _: None)))
    else:
        click.echo(format_summary(summary))


@click.command()
@click.argument("reference", metavar="REF", type=Path)
@click.argument("degraded", metavar="DEG", type=Path)
@audio_channel_option
@_json_option
def quality(reference: Path, degraded: Path, audio_channel: int, as_json: bool) -> None:
    """Compute PESQ, STOI and log spectral distance.

    REF is the reference audio and DEG the degraded audio. For two directories, files are paired by
    name and the means are printed. Pairs with a silent reference are skipped and counted.

    \b
    Example: bwe quality original.flac extended.wav
    """
    from bwe.metrics.quality import QUALITY_METRICS, quality_of_paths

    with open_progress_bar("quality") as progress:
        result = quality_of_paths(reference, degraded, note, progress, audio_channel)
    if as_json:
        click.echo(json.dumps(result))
        return
    for name in QUALITY_METRICS:
        click.echo(f"{name:5} {'n/a' if result[name] is None else f'{result[name]:.3f}'}")
