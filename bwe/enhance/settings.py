"""Model sizes and training schedule of the enhancers."""

from dataclasses import dataclass

from bwe.util.options import validate_option


@dataclass(frozen=True)
class EnhanceSettings:
    """The options that conf/enhance.conf documents."""

    mask_channels: int = 16
    dae_width: int = 256
    steps: int = 3000
    batch_size: int = 12
    seconds: float = 1.6
    learning_rate: float = 0.005
    clean_share: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("mask_channels", "dae_width", "steps", "batch_size", "learning_rate"):
            validate_option(getattr(self, name) > 0, name, "above 0")
        validate_option(0.5 <= self.seconds <= 10, "seconds", "from 0.5 to 10")
        validate_option(0 <= self.clean_share < 1, "clean_share", "from 0 to below 1")
        validate_option(self.seed >= 0, "seed", "0 or more")
