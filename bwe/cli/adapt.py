"""`bwe adapt`."""

from pathlib import Path

import click

from bwe.adapt.settings import AdaptSettings
from bwe.cli.common import (
    SYSTEM_HELP,
    audio_channel_option,
    build_field_options,
    note,
    select_specified_options,
)
from bwe.util.options import build_settings
from bwe.util.progress import open_progress_bar

_SETTING_HELP = {
    "minutes": "Wall-clock time limit in minutes, not counting the time spent on --calls.",
    "steps": "Maximum number of training steps; 0 fits only the back end.",
    "batch_size": "Number of chunks per step.",
    "seconds": "Chunk duration in seconds.",
    "learning_rate": "Learning rate, relative to the magnitude of each row of weights.",
    "wideband_share": "Fraction of chunks that stay wideband, from 0 to below 1.",
    "seed": "Random seed.",
}


@click.command()
@click.option("--system", type=Path, required=True, help=SYSTEM_HELP)
@click.option(
    "--calls",
    type=Path,
    help="Directory of at least 20 unlabelled in-domain calls, for the back end's centring and "
    "score normalisation. Not for PLDA systems. [default: none]",
)
@click.option(
    "--skip-bad-clips",
    is_flag=True,
    help="Skip and list the clips of SPEECH and --calls that cannot be read.",
)
@audio_channel_option
@build_field_options({"": AdaptSettings}, _SETTING_HELP)
@click.argument("speech", type=Path)
@click.argument("output_directory", metavar="OUT_DIR", type=Path)
def adapt(
    system: Path,
    calls: Path | None,
    skip_bad_clips: bool,
    audio_channel: int,
    speech: Path,
    output_directory: Path,
    **option_values: str | None,
) -> None:
    """Adapt an extractor to telephone audio by distillation.

    A copy of the extractor, the student, is trained to produce the original's wideband embeddings
    from telephone audio. SPEECH is a directory or data dir of unlabelled wideband speech.

    OUT_DIR/student.onnx is a drop-in replacement for the original, whose wideband enrolments stay
    valid. OUT_DIR also holds a back end whose scores keep the original's scale, and can be passed
    as --system.

    \b
    Example: bwe adapt --system campplus.onnx --minutes 10 speech adapted
    """
    from bwe.adapt.system import adapt

    settings = build_settings(AdaptSettings, select_specified_options(option_values))
    with open_progress_bar("adapt") as progress:
        result = adapt(
            system,
            speech,
            output_directory,
            settings,
            calls=calls,
            audio_channel=audio_channel,
            skip_bad_clips=skip_bad_clips,
            note=note,
            progress=progress,
        )
    click.echo(
        "Held-out speakers, wideband and through simulated telephone channels:\n\n"
        f"{'':22}{'EER %':>30}{'False accepts %':>22}{'Cosine to':>12}\n"
        f"{'':22}{'wideband':>10}{'test side':>11}{'both':>9}"
        f"{'test side':>13}{'both':>9}{'wideband':>12}"
    )
    for name, metrics in result.metrics.items():
        click.echo(
            f"{name:22}{metrics.eer_wide:10.2f}{metrics.eer_test:11.2f}{metrics.eer_both:9.2f}"
            f"{metrics.false_accept_test:13.1f}{metrics.false_accept_both:9.1f}{metrics.cosine:12.3f}"
        )
    hint = "pass it as --system or --extractor"
    click.echo(f"\n{output_directory} holds the last row's system; {hint}.")
