"""`bwe train-backend` and `bwe score`, which read the embeddings from `bwe embed`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import click

from bwe.backend import BackendSettings
from bwe.backend.scorer import DEFAULT_COHORT_TOP_COUNT, Scorer
from bwe.cli.common import note
from bwe.errors import BweError, add_error_context
from bwe.util.files import require_not_input
from bwe.util.options import build_settings, read_options


def _resolve_scp_path(path: Path) -> Path:
    return path / "xvector.scp" if path.is_dir() else path


def _iterate_indirect_inputs(system: Path | None, scp_paths: list[Path]) -> Iterator[Path]:
    """Yield the back end's files, and the ark files that `scp_paths` reference."""
    from bwe.data.ark import list_ark_paths
    from bwe.models.locate import find_backend_directory, list_backend_files

    if directory := system and find_backend_directory(system):
        yield from list_backend_files(directory)
    for scp_path in set(scp_paths):
        yield from list_ark_paths(scp_path)


@click.command()
@click.option(
    "--config",
    type=Path,
    help="File of back-end options, such as conf/backend.conf. [default: built-in settings]",
)
@click.argument("embeddings_path", metavar="EMBEDDINGS", type=Path)
@click.argument("utt2spk", type=Path)
@click.argument("output_directory", metavar="OUT_DIR", type=Path)
def train_backend(
    config: Path | None, embeddings_path: Path, utt2spk: Path, output_directory: Path
) -> None:
    """Train an LDA and PLDA back end on embeddings.

    EMBEDDINGS is an scp file or a directory from `bwe embed`, and UTT2SPK must label every entry.
    Writes mean.vec, transform.mat and plda to OUT_DIR.

    \b
    Example: bwe train-backend work/demo/exp/wide/xvectors_dev work/demo/data/dev/utt2spk plda
    """
    from bwe.commands import scoring

    settings = build_settings(BackendSettings, read_options(*filter(None, [config])))
    scoring.train_backend(_resolve_scp_path(embeddings_path), utt2spk, output_directory, settings)


@click.command()
@click.option(
    "--system",
    type=Path,
    help="Back end to score with: a recipe work dir, a model, or a directory with a plda file. "
    "[default: cosine scoring]",
)
@click.option("--cosine", is_flag=True, help="Use cosine scoring even if --system has PLDA.")
@click.option("--enrol", type=Path, help="Embeddings of the enrolment side. [default: EMBEDDINGS]")
@click.option(
    "--model2utt",
    type=Path,
    help="Table of the clips to average for each enrolment model, in spk2utt format. "
    "[default: one clip per model]",
)
@click.option(
    "--centre", type=Path, help="In-domain embeddings whose mean is subtracted from both sides."
)
@click.option(
    "--enrol-centre",
    type=Path,
    help="Embeddings whose mean is subtracted from the enrolment side. [default: --centre]",
)
@click.option("--adaptation", type=Path, help="In-domain embeddings to adapt the back end to.")
@click.option(
    "--utt2spk",
    type=Path,
    help="Speaker labels of the --adaptation set. [default: unsupervised adaptation]",
)
@click.option(
    "--adapt-plda",
    is_flag=True,
    help="Also apply Kaldi's unsupervised PLDA adaptation, if --adaptation is unlabelled.",
)
@click.option(
    "--cohort",
    type=Path,
    help="Cohort embeddings for adaptive S-norm. [default: no score normalisation]",
)
@click.option(
    "--top",
    type=click.IntRange(0),
    default=DEFAULT_COHORT_TOP_COUNT,
    show_default=True,
    metavar="N",
    help="Number of top cohort scores for adaptive S-norm; 0 uses all.",
)
@click.argument("trials", type=Path)
@click.argument("embeddings_path", metavar="EMBEDDINGS", type=Path)
@click.argument("output_path", metavar="SCORES", type=Path)
def score(
    system: Path | None,
    cosine: bool,
    enrol: Path | None,
    model2utt: Path | None,
    centre: Path | None,
    enrol_centre: Path | None,
    adaptation: Path | None,
    utt2spk: Path | None,
    adapt_plda: bool,
    cohort: Path | None,
    top: int,
    trials: Path,
    embeddings_path: Path,
    output_path: Path,
) -> None:
    """Score a trial list from embeddings.

    Writes one score per trial to SCORES. EMBEDDINGS, and each option that takes embeddings, is an
    scp file or a directory from `bwe embed`. If TRIALS has labels, EER and minDCF are printed;
    `bwe metrics` adds confidence intervals.

    \b
    Example: bwe score --system work/demo work/demo/data/eval/trials \\
      work/demo/exp/wide/xvectors_eval scores
    """
    from bwe.commands.scoring import fit_scorer, score_scp_files
    from bwe.data.ark import read_embedding_dim
    from bwe.data.trials import read_pairs
    from bwe.metrics.detection import DETECTION_LABELS, compute_point_estimates
    from bwe.models.load import load_scorer
    from bwe.models.space import require_one_space

    side_paths = _resolve_scp_path(enrol or embeddings_path), _resolve_scp_path(embeddings_path)
    adaptation = adaptation and _resolve_scp_path(adaptation)
    cohort = cohort and _resolve_scp_path(cohort)
    if enrol_centre and not centre:
        raise BweError(
            f"--enrol-centre {enrol_centre} leaves the test side uncentred; add --centre"
        )
    centre_paths = (
        (_resolve_scp_path(enrol_centre or centre), _resolve_scp_path(centre)) if centre else None
    )
    if adapt_plda and not adaptation:
        note("--adapt-plda is ignored without --adaptation")
    top_source = click.get_current_context().get_parameter_source("top")
    if top_source is not click.core.ParameterSource.DEFAULT and not cohort:
        note(f"--top {top} is ignored without --cohort")
    scp_paths = list(filter(None, [*side_paths, *(centre_paths or ()), adaptation, cohort]))
    indirect_paths = _iterate_indirect_inputs(system, scp_paths)
    require_not_input(output_path, chain([trials, model2utt, utt2spk], scp_paths, indirect_paths))
    require_one_space(scp_paths, system)
    base_scorer = (
        load_scorer(system) if system else Scorer.create_cosine(read_embedding_dim(side_paths[1]))
    )
    if system and base_scorer.scorer_type == "cosine" and not cosine:
        note(f"{system}: has no back end, so the scores are cosines")
    scorer = fit_scorer(
        replace(base_scorer.to_cosine() if cosine else base_scorer, adapts_plda=adapt_plda),
        adaptation=adaptation,
        utt2spk=utt2spk,
        centres=centre_paths,
        cohort=cohort,
        top=top,
    )
    trial_list = read_pairs(trials)
    with add_error_context(trials):
        scores = score_scp_files(scorer, trial_list, *side_paths, model2utt)
    trial_list.write_scores(output_path, scores)
    if trial_list.is_target.any():
        for name, value in compute_point_estimates(scores, trial_list.is_target).items():
            click.echo(f"{DETECTION_LABELS[name]:14}{value:7.3f}")
