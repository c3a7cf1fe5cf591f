"""Real calls in a user's corpus: which clips are narrowband, and which trials contain them."""

import json
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path

from bwe.recipe.plan.study import Study
from bwe.util.files import write_lines

BANDS_DIRECTORY = "data/bands"
"""Relative to the work dir. Also the name of the task that writes it."""
_SUMMARY_FILE = "calls.json"


class NarrowbandSides(IntEnum):
    """The number of sides of a trial that were recorded as narrowband."""

    NONE = 0
    ONE = 1
    BOTH = 2


@dataclass(frozen=True)
class CallSummary:
    """The result of stage 0's bandwidth detection. The defaults describe a wideband corpus."""

    sides: tuple[int, ...] = (NarrowbandSides.NONE,)
    """The `NarrowbandSides` values for which eval has both target and non-target trials."""
    lead: bool = False
    """Whether trials with a real call outnumber the others."""
    dev_bands: tuple[str, ...] = ("wide",)

    @classmethod
    def from_study(cls, study: Study) -> CallSummary:
        if not has_band_detection(study):
            return cls() if "dev" in study.splits else cls(dev_bands=())
        record = json.loads((study.work_dir / BANDS_DIRECTORY / _SUMMARY_FILE).read_bytes())
        return cls(tuple(record["sides"]), record["lead"], tuple(record["dev_bands"]))

    def write(self, output_directory: Path) -> None:
        write_lines(output_directory / _SUMMARY_FILE, [json.dumps(asdict(self))])

    def can_recentre(self, sides: NarrowbandSides) -> bool:
        """Return whether dev has each band of such trials, since re-centring is done per band."""
        required_bands = {
            NarrowbandSides.NONE: {"wide"},
            NarrowbandSides.ONE: {"wide", "narrow"},
            NarrowbandSides.BOTH: {"narrow"},
        }
        return required_bands[sides] <= set(self.dev_bands)


def has_band_detection(study: Study) -> bool:
    """Return whether stage 0 detects real calls in the corpus.

    The demo has none, and the trial lists of a public corpus are scored unpartitioned.
    """
    return study.eg == "folder"


def read_narrowband_clips(study: Study, split: str) -> set[str]:
    if not has_band_detection(study):
        return set()
    return set(
        (study.work_dir / BANDS_DIRECTORY / f"{split}.narrowband").read_text("utf-8").split()
    )
