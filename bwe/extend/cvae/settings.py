"""The reducer type, model sizes and training schedule of `cvae`."""

from dataclasses import dataclass

from bwe.util.options import require_choice, validate_option

REDUCERS = ("pca", "sae", "ssae", "vae", "cvae")


@dataclass(frozen=True)
class CvaeSettings:
    """The options that conf/cvae.conf documents."""

    reducer: str = "cvae"
    mvn: bool = False
    dim: int = 10
    hidden: int = 128
    reconstruction_weight: float = 10
    steps: int = 2000
    chunks: int = 1500
    components: int = 32
    telephone_share: float = 0.15
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("--reducer", self.reducer, REDUCERS)
        for name in ("dim", "hidden", "reconstruction_weight", "steps", "chunks", "components"):
            validate_option(getattr(self, name) > 0, name, "above 0")
        validate_option(self.dim <= 100, "dim", "at most 100")
        validate_option(self.components <= 10 * self.chunks, "components", "at most 10 per chunk")
        validate_option(0 <= self.telephone_share <= 1, "telephone_share", "from 0 to 1")
        validate_option(self.seed >= 0, "seed", "0 or more")
