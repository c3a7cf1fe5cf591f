"""What the benchmarks of `bwe compare` share: rating all pairs of some files, and one table row."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bwe.data.trials import Trials
from bwe.forensic.comparer import Comparer
from bwe.forensic.recording import Recording, load_file
from bwe.forensic.shared_audio import NO_SPANS
from bwe.metrics.likelihood import likelihood_measures
from bwe.recipe.report.results import format_interval

HEADER = (
    "| Row | Pairs with LR | Target pairs with LR | Non-target LR > 10 | Target LR < 1/10 "
    "| Cllr | minCllr |"
)


def analyse_file(comparer: Comparer, path: Path, channel: str = "") -> Recording:
    """Analyse a file once for all its pairs, so audio that two files share is not excluded."""
    options = replace(comparer.options[0], channel=channel)
    return comparer.analyser.analyse(load_file(str(path), 0), options, NO_SPANS)


def compute_pair_llrs(
    comparer: Comparer,
    questioned: Sequence[Recording],
    references: Sequence[Recording],
    is_trial: np.ndarray,
    *,
    as_one_case: bool = False,
) -> np.ndarray:
    """Return the LLR, or NaN, of each pair in the mask `is_trial`, in row-major order.

    Each pair is a case of its own, unless `as_one_case` makes one of each questioned file.
    """
    llrs: list[float | None] = []
    for recording, row in zip(questioned, is_trial, strict=True):
        others = [references[index] for index in np.flatnonzero(row).tolist()]
        for case in [others] if as_one_case else ([other] for other in others):
            llrs += [result.llr for result in comparer.rater.rate(recording, case)]
    return np.array(llrs, float)


def format_row(name: str, llrs: np.ndarray, is_trial: np.ndarray, speakers: Sequence[str]) -> str:
    """Return a line of the table. Its intervals are 95%, from a bootstrap over speakers."""
    sides, has_llr = np.array(np.nonzero(is_trial)), ~np.isnan(llrs)
    names, indices = np.unique(speakers, return_inverse=True)
    first, second = indices[sides]
    is_target, uniform = first == second, np.full(len(names), 1 / len(names))
    counts = np.random.default_rng(0).multinomial(len(names), uniform, 1000).astype(np.float32)
    cells = [name, f"{has_llr.mean():.1%}", f"{has_llr[is_target].sum()} of {is_target.sum()}"]
    for mask, is_misleading in ((~is_target, llrs > np.log(10)), (is_target, llrs < -np.log(10))):
        weights = counts[:, first[mask]] * np.where(is_target[mask], 1, counts[:, second[mask]])
        rates = 100 * weights @ is_misleading[mask] / weights.sum(axis=1).clip(1)
        low, high = np.percentile(rates, [2.5, 97.5])
        cells.append(f"{is_misleading[mask].mean():.1%} ({low:.1f}, {high:.1f})")
    if min((has_llr & is_target).sum(), (has_llr & ~is_target).sum()) >= 10:
        utt2spk = {str(index): speaker for index, speaker in enumerate(speakers)}
        trials = Trials(list(utt2spk), sides[:, has_llr], is_target[has_llr])
        metrics = likelihood_measures(trials, llrs[has_llr], utt2spk)
        cells += [format_interval(metrics, "cllr", ".3f"), f"{metrics['min_cllr']:.3f}"]
    return f"| {' | '.join(cells)} |"
