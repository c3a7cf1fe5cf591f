"""Checking that the recordings in a reference directory are of one speaker."""

from collections.abc import Sequence

import numpy as np

from bwe.forensic.rating import Rater
from bwe.forensic.recording import Recording
from bwe.forensic.result import ReferenceDirectory

_MIN_LLR = -1
_MAX_LISTED_FILES = 10


def describe_disagreement(
    rater: Rater, references: Sequence[Recording | ReferenceDirectory]
) -> str:
    """Name two groups of files whose mean LLR supports different speakers, or return ""."""
    analyses = {r.file: r.speech for r in references if isinstance(r, Recording) and r.speech}
    if len(analyses) < 2:
        return ""
    from scipy.cluster.hierarchy import linkage, to_tree

    files, speech = list(analyses), list(analyses.values())
    llrs = np.concatenate([rater.compute_llrs(s, speech[i + 1 :]) for i, s in enumerate(speech)])
    root = to_tree(linkage(llrs.max() - llrs, "average"))
    if (mean_llr := llrs.max() - root.dist) >= _MIN_LLR:
        return ""
    first, second = (
        ", ".join(files[index] for index in sorted(indices)[:_MAX_LISTED_FILES])
        + " and others" * (len(indices) > _MAX_LISTED_FILES)
        for indices in sorted((root.left.pre_order(), root.right.pre_order()), key=len)
    )
    return (
        f"its files disagree on the speaker: {first} against {second} have a mean LLR of "
        f"{mean_llr:+.2f}; listen, and keep one speaker's files in the directory"
    )
