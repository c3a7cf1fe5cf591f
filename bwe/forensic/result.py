"""The result of a comparison for one reference."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bwe.forensic.condition import BANDS
from bwe.forensic.recording import Recording
from bwe.forensic.variants import VariantPair


class ReferenceDirectory(NamedTuple):
    """Known recordings of one speaker. `file` is the path as typed."""

    file: str


@dataclass(frozen=True)
class Result:
    """`llr` is a natural logarithm. Where it is withheld, it is None and `reason` says why.

    `unbounded_llr` is the output of the logistic regression, before shrinkage, bounds and screens.
    """

    reference: Recording | ReferenceDirectory
    variants: VariantPair | None = None
    score: float | None = None
    llr: float | None = None
    unbounded_llr: float | None = None
    bounded: bool = False
    reason: str = ""
    notes: tuple[str, ...] = ()
    parts: tuple[Result, ...] = ()
    """The results of a directory's recordings."""

    @classmethod
    def from_directory(cls, file: str, parts: list[Result]) -> Result:
        """Average the LLRs. Their sum would treat one speaker's recordings as independent."""
        rated = [part for part in parts if part.llr is not None]
        used = rated or [part for part in parts if part.score is not None]

        def compute_mean(values: list[float | None]) -> float | None:
            known = [value for value in values if value is not None]
            return round(float(np.mean(known)), 4) if known else None

        return cls(
            ReferenceDirectory(file),
            used[0].variants if used else None,
            compute_mean([part.score for part in used]),
            compute_mean([part.llr for part in used]),
            compute_mean([part.unbounded_llr for part in used]),
            any(part.bounded for part in used),
            "" if rated else f"none of its files gets a ratio: {parts[0].reason}",
            (f"the mean LLR of {len(rated)} of its {len(parts)} recordings",) if rated else (),
            tuple(parts),
        )

    @property
    def pairs(self) -> tuple[Result, ...]:
        """The results of the single recordings behind this one."""
        return self.parts or (self,)

    @property
    def checksum(self) -> str:
        return self.reference.sha256 if isinstance(self.reference, Recording) else ""

    @property
    def bands(self) -> tuple[str, str] | None:
        return self.variants and (self.variants[0].condition.band, self.variants[1].condition.band)

    @property
    def band_names(self) -> str:
        return " against ".join(BANDS[b].title for b in self.bands) if self.bands else "not scored"

    @property
    def log10_lr(self) -> float | None:
        return None if self.llr is None else round(self.llr / math.log(10), 4)

    @property
    def sort_key(self) -> list[float]:
        """Orders results by their support for the same-speaker hypothesis."""
        values = self.llr, self.score if self.llr is None else self.unbounded_llr, self.score
        return [-math.inf if value is None else value for value in values]


def format_pairing(variants: VariantPair) -> str:
    return " against ".join(f"[{variant}]" for variant in variants)
