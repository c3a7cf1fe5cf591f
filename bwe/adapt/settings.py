"""The options of `bwe adapt`."""

from dataclasses import dataclass

from bwe.util.options import validate_option


@dataclass(frozen=True)
class AdaptSettings:
    """The options that docs/adapt.md documents."""

    minutes: float = 25
    steps: int = 20000
    batch_size: int = 12
    seconds: float = 2
    learning_rate: float = 0.005
    wideband_share: float = 0.12
    seed: int = 0

    def __post_init__(self) -> None:
        validate_option(0 < self.minutes <= 10000, "minutes", "above 0 and at most 10000")
        validate_option(self.steps >= 0, "steps", "0 or more")
        validate_option(2 <= self.batch_size <= 1024, "batch_size", "from 2 to 1024")
        validate_option(1 <= self.seconds <= 10, "seconds", "from 1 to 10")
        validate_option(self.learning_rate > 0, "learning_rate", "above 0")
        validate_option(0 <= self.wideband_share < 1, "wideband_share", "from 0 to below 1")
        validate_option(self.seed >= 0, "seed", "0 or more")
