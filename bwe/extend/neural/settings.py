"""The size, schedule and loss weights of `neural`."""

from dataclasses import dataclass

from bwe.util.options import validate_option


@dataclass(frozen=True)
class NeuralSettings:
    """The options that docs/training.md documents."""

    width: int = 160
    steps: int = 6000
    batch_size: int = 20
    seconds: float = 2.4
    learning_rate: float = 0.012
    weight_decay: float = 0.1
    filterbank_weight: float = 0.5
    steadiness_weight: float = 0.7
    embedding_weight: float = 3
    hidden_weight: float = 1
    telephone_share: float = 0.7
    neighbours: int = 2
    start_share: float = 0.5
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("width", "steps", "batch_size", "learning_rate", "neighbours"):
            validate_option(getattr(self, name) > 0, name, "above 0")
        weights = ("filterbank_weight", "steadiness_weight", "embedding_weight", "hidden_weight")
        for name in ("weight_decay", "seed", *weights):
            validate_option(getattr(self, name) >= 0, name, "0 or more")
        validate_option(0.5 <= self.seconds <= 10, "seconds", "from 0.5 to 10")
        for name in ("telephone_share", "start_share"):
            validate_option(0 <= getattr(self, name) <= 1, name, "from 0 to 1")
