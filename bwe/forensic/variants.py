"""The condition and duration in which a set's clips match one recording of a case."""

from typing import NamedTuple

from bwe.forensic.condition import RecordingCondition


class ConditionNotCovered(Exception):
    """A set cannot be brought to a variant. The message gives the cause and the fix."""


class SetVariant(NamedTuple):
    condition: RecordingCondition
    seconds: float = 0
    """The net speech that each clip is cut to. With 0, clips are not cut."""
    averaged_count: int = 1
    """How many embeddings of a session are averaged, to match a longer recording."""

    def __str__(self) -> str:
        duration = f", cut to {self.seconds:.1f} s" if self.seconds else ""
        if self.averaged_count > 1:
            duration += f", {self.averaged_count} clips long"
        return f"{self.condition}{duration}"


type VariantPair = tuple[SetVariant, SetVariant]
"""The variants for the two recordings of a pair. The one with the wider band is first."""
