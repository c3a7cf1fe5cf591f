"""`bwe compare`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bwe.cli.common import SYSTEM_HELP, audio_channel_option, note
from bwe.errors import BweError
from bwe.util.progress import open_progress_bar

if TYPE_CHECKING:
    from bwe.forensic.comparer import Comparer
    from bwe.forensic.recording import Recording
    from bwe.forensic.result import Result

_SET_HELP = "A data dir, or a directory of <speaker>/<session>/<clip>."


@click.command()
@click.option("--system", type=Path, required=True, help=SYSTEM_HELP)
@click.option("--calibration", type=Path, help=f"Calibration set. {_SET_HELP}")
@click.option("--validation", type=Path, help="Validation set of other speakers. Default: folds.")
@click.option("--adaptation", type=Path, help="Calls from the case's system; labels are optional.")
@click.option("--adapt-plda", is_flag=True, help="With no labels, adapt PLDA too, as Kaldi does.")
@click.option("--reference", type=Path, help="Cohort for adaptive S-norm; labels are optional.")
@click.option(
    "--channel",
    default="",
    metavar="NAME",
    help="Channel of the narrowband files, such as amr. NAME,NAME sets A's and the others'.",
)
@click.option("--method", metavar="NAME", help="Extender for narrowband files, or none.")
@audio_channel_option
@click.option(
    "--questioned-channel", type=click.IntRange(1), metavar="N", help="Audio channel of A alone."
)
@click.option(
    "--questioned-speaker",
    metavar="LABEL",
    help="Speaker to compare, if A has several. 1,2 takes both labels as one speaker.",
)
@click.option(
    "--reference-speaker",
    "reference_speakers",
    metavar="FILE=LABEL",
    multiple=True,
    help="Speaker to compare in a reference file. Repeat it for each such file.",
)
@click.option("--rttm", type=Path, help="Speaker turns, in place of diarisation.")
@click.option("--report", type=Path, help="Write an HTML case report.")
@click.option("--case-id", metavar="TEXT", help="Name of the case in the report.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@click.argument("questioned", metavar="A")
@click.argument("references", metavar="B [C ...]", nargs=-1, required=True)
def compare(
    system: Path,
    report: Path | None,
    case_id: str | None,
    as_json: bool,
    audio_channel: int,
    questioned_channel: int | None,
    questioned_speaker: str | None,
    reference_speakers: tuple[str, ...],
    questioned: str,
    references: tuple[str, ...],
    **options: Any,
) -> None:
    """Compute forensic likelihood ratios between recordings.

    A is the questioned recording. Each reference B is a file, or a directory of one speaker's
    files. LLRs are natural logarithms. A pair that the calibration does not cover gets none, and
    neither does a file with several speakers until one is selected.

    \b
    Example: bwe compare --system work/mine --report case.html call.wav suspects/*.wav
    """
    from bwe.forensic.comparer import Comparer
    from bwe.forensic.notes import collect_notes

    if report and report.suffix.lower() not in (".html", ".htm"):
        raise BweError(f"{report}: the report is a web page; end its name in .html")
    speakers = dict(_parse_reference_speaker(text, references) for text in reference_speakers)
    speakers |= {questioned: questioned_speaker} if questioned_speaker else {}
    with open_progress_bar("compare") as progress:
        comparer = Comparer.load(system, progress, audio_channel=audio_channel, **options)
        channels = questioned_channel or audio_channel, audio_channel
        first, results = comparer.compare(
            questioned, references, progress, channels, speakers=speakers
        )
    for text in collect_notes(comparer, first, results):
        note(text)
    if report:
        from bwe.forensic.report import write_case_report

        command = _format_command_line(click.get_current_context())
        write_case_report(report, comparer, first, results, command=command, case_id=case_id)
    if as_json:
        click.echo(json.dumps([_format_json_row(comparer, first, result) for result in results]))
    else:
        _print_table(results)


def _parse_reference_speaker(text: str, references: tuple[str, ...]) -> tuple[str, str]:
    """With a single reference, `FILE=` may be omitted."""
    file, _, label = text.rpartition("=")
    if not label or not (file or len(references) == 1):
        raise BweError(f"--reference-speaker is {text!r}; write it as FILE=LABEL, such as b.wav=2")
    return file or references[0], label


def _format_command_line(context: click.Context) -> str:
    """Return the command that repeats this run."""
    args = ["bwe", "compare"]
    for parameter in context.command.params:
        value = context.params.get(parameter.name or "")
        if isinstance(parameter, click.Argument):
            files = value if isinstance(value, tuple) else [value]
            args += [f"./{file}" if str(file).startswith("-") else str(file) for file in files]
        elif isinstance(value, tuple):
            args += [arg for item in value for arg in (parameter.opts[0], item)]
        elif value:
            args += parameter.opts if value is True else [*parameter.opts, str(value)]
    return shlex.join(args)


def _format_json_row(
    comparer: Comparer, questioned: Recording, result: Result
) -> dict[str, object]:
    from bwe.forensic.notes import collect_notes

    return {
        "file": result.reference.file,
        "score": result.score,
        "llr": result.llr,
        "log10_lr": result.log10_lr,
        "bounded": result.bounded,
        "pairing": result.bands,
        "conditions": result.variants and [str(side) for side in result.variants],
        "reason": result.reason or None,
        "notes": collect_notes(comparer, questioned, [result]),
    }


def _print_table(results: list[Result]) -> None:
    click.echo(f"{'Score':>8} {'LLR':>7} {'':9} {'Pairing':38} File")
    for r in results:
        score, llr = ("none" if value is None else f"{value:+.2f}" for value in (r.score, r.llr))
        mark = "(bounded)" if r.bounded else ""
        click.echo(f"{score:>8} {llr:>7} {mark:9} {r.band_names:38} {r.reference.file}")
