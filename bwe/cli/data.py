"""Commands on data dirs: `bwe features`, `bwe embed` and `bwe data`."""

from pathlib import Path

import click

from bwe.cli.common import SYSTEM_HELP, audio_channel_option, note
from bwe.data import DataDir, tools
from bwe.errors import BweError
from bwe.util.files import require_not_input
from bwe.util.options import build_settings, read_options
from bwe.util.progress import open_progress_bar

_POSITIVE_INT = click.IntRange(min=1)


@click.command()
@click.option(
    "--mfcc-config", type=Path, required=True, help="File of MFCC options, such as conf/mfcc.conf."
)
@click.option(
    "--vad-config",
    type=Path,
    required=True,
    help="File of energy VAD options, such as conf/vad.conf.",
)
@audio_channel_option
@click.argument("source_dir", metavar="SRC_DATA", type=Path)
@click.argument("output_directory", metavar="DST_DATA", type=Path)
def features(
    mfcc_config: Path,
    vad_config: Path,
    audio_channel: int,
    source_dir: Path,
    output_directory: Path,
) -> None:
    """Compute MFCCs and VAD decisions for a data dir.

    Writes DST_DATA, a copy of SRC_DATA with feats.scp and vad.scp.

    \b
    Example: bwe features --mfcc-config conf/mfcc.conf --vad-config conf/vad.conf \\
      work/demo/data/eval_nbwe with_features
    """
    from bwe.commands.featurise import write_features
    from bwe.features import EnergyVad, Mfcc

    mfcc = build_settings(Mfcc, read_options(mfcc_config))
    vad = build_settings(EnergyVad, read_options(vad_config))
    with open_progress_bar("features") as progress:
        write_features(source_dir, output_directory, mfcc, vad, progress, audio_channel)


@click.command()
@click.option("--system", type=Path, required=True, help=SYSTEM_HELP)
@click.option(
    "--all-frames",
    is_flag=True,
    help="Skip speech detection and embed every frame, as the model's original toolkit does.",
)
@click.option(
    "--skip-bad-clips",
    is_flag=True,
    help="Skip and list the clips that cannot be read or contain no speech.",
)
@audio_channel_option
@click.argument("source", metavar="DATA_OR_DIRECTORY", type=Path)
@click.argument("output_directory", metavar="OUT_DIR", type=Path)
def embed(
    system: Path,
    all_frames: bool,
    skip_bad_clips: bool,
    audio_channel: int,
    source: Path,
    output_directory: Path,
) -> None:
    """Extract a speaker embedding from each clip.

    Writes xvector.ark and xvector.scp to OUT_DIR. The input is a data dir, or a directory that is
    searched recursively for audio; in a directory, a clip's key is its relative path.

    \b
    Example: bwe embed --system work/demo work/demo/data/eval_nbwe embeddings
    """
    from bwe.commands.embed import embed_data_dir

    with open_progress_bar("embed") as progress:
        embed_data_dir(
            system,
            source,
            output_directory,
            note,
            progress,
            audio_channel,
            all_frames=all_frames,
            skip_bad_clips=skip_bad_clips,
        )


@click.group()
def data() -> None:
    """Validate, fix, split, subset and combine data dirs.

    \b
    Example: bwe data validate data/calls
    """


def _write_data_dir(data_dir: DataDir, output_directory: Path, *source_dirs: Path) -> None:
    require_not_input(output_directory, source_dirs)
    data_dir.write(output_directory)
    click.echo(f"{output_directory}: {_format_size(data_dir)}")


def _format_size(data_dir: DataDir) -> str:
    return f"{len(data_dir.utt2spk)} utterances of {len(data_dir.spk2utt)} speakers"


@data.command()
@click.argument("data_dir", metavar="DATA", type=Path)
def validate(data_dir: Path) -> None:
    """Check that a data dir meets Kaldi's requirements.

    \b
    Example: bwe data validate data/calls
    """
    click.echo(f"{data_dir}: valid, with {_format_size(tools.validate(data_dir))}")


@data.command()
@click.argument("data_dir", metavar="DATA", type=Path)
def fix(data_dir: Path) -> None:
    """Sort a data dir's tables and drop incomplete entries.

    An id is dropped if any table lacks it. The original tables are saved in DATA/.backup/.

    \b
    Example: bwe data fix data/calls
    """
    dropped_ids = tools.fix(data_dir)
    click.echo("\n  ".join([f"{data_dir}: fixed; {len(dropped_ids)} id(s) dropped", *dropped_ids]))


@data.command()
@click.option(
    "--per-utt",
    is_flag=True,
    help="Split by utterance, so that a speaker may span shards. Writes DATA/splitNutt.",
)
@click.argument("data_dir", metavar="DATA", type=Path)
@click.argument("shard_count", metavar="N", type=_POSITIVE_INT)
def split(per_utt: bool, data_dir: Path, shard_count: int) -> None:
    """Split a data dir into N shards, by speaker.

    Writes DATA/splitN/1 to DATA/splitN/N.

    \b
    Example: bwe data split data/calls 4
    """
    shards = tools.split(DataDir.read(data_dir), shard_count, per_utterance=per_utt)
    for job_number, shard in enumerate(shards, 1):
        shard.write(data_dir / f"split{shard_count}{'utt' if per_utt else ''}" / str(job_number))


@data.command()
@click.option(
    "--count",
    type=_POSITIVE_INT,
    help="Number of utterances to sample at random, after any list is applied.",
)
@click.option("--utt-list", type=Path, help="File of utterance ids to keep, one per line.")
@click.option("--spk-list", type=Path, help="File of speaker ids to keep, one per line.")
@click.argument("source_dir", metavar="SRC_DATA", type=Path)
@click.argument("output_directory", metavar="DST_DATA", type=Path)
def subset(
    count: int | None,
    utt_list: Path | None,
    spk_list: Path | None,
    source_dir: Path,
    output_directory: Path,
) -> None:
    """Copy a subset of a data dir.

    At least one of --count, --utt-list and --spk-list is required.

    \b
    Example: bwe data subset --count 100 data/calls data/calls_100
    """
    if not (count or utt_list or spk_list):
        raise BweError("no subset is specified; pass --count, --utt-list or --spk-list")
    data_dir = DataDir.read(source_dir)
    if spk_list:
        data_dir = tools.select(data_dir, spk_list, speakers=True)
    if utt_list:
        data_dir = tools.select(data_dir, utt_list, speakers=False)
    if count:
        data_dir = tools.sample(data_dir, count)
    _write_data_dir(data_dir, output_directory, source_dir)


@data.command()
@click.argument("output_directory", metavar="DST_DATA", type=Path)
@click.argument("source_dirs", metavar="SRC_DATA...", type=Path, nargs=-1, required=True)
def combine(output_directory: Path, source_dirs: tuple[Path, ...]) -> None:
    """Merge several data dirs into DST_DATA.

    \b
    Example: bwe data combine data/all data/calls data/studio
    """
    _write_data_dir(tools.combine(source_dirs), output_directory, *source_dirs)
