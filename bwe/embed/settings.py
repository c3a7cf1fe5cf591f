"""Architecture and training options of each extractor type."""

from dataclasses import dataclass
from typing import ClassVar

from bwe.util.options import added_option, require_choice, validate_option

CONTEXT_FRAMES = 15
"""The TDNN's receptive field: the input frames needed for one frame at the pooling layer."""


@dataclass(frozen=True)
class TdnnSettings:
    """The options of conf/tdnn.conf, documented in that file."""

    width: int = 224
    pooled_width: int = 672
    embedding_dim: int = 512
    loss: str = "am-softmax"
    margin: float = 0.2
    scale: float = 30
    epochs: float = 2.2
    min_steps: int = 300
    batch_size: int = 128
    min_chunk: int = 100
    max_chunk: int = 200
    frame_stride: int = 6
    learning_rate: float = 0.006
    weight_decay: float = 0.4
    augmented: bool = True
    seed: int = 0
    min_frames: int = added_option(0)
    min_clips: int = added_option(1)
    processes: int = added_option(1)
    masking: float = added_option(0.0)
    averaged_share: float = added_option(0.0)

    _FRAME_STRIDES: ClassVar[tuple[int, ...]] = (1, 3, 6)

    def __post_init__(self) -> None:
        require_choice("--loss", self.loss, ("softmax", "am-softmax"))
        for name in ("width", "pooled_width", "embedding_dim", "batch_size"):
            validate_option(2 <= getattr(self, name) <= 16384, name, "from 2 to 16384")
        for name in ("scale", "epochs", "learning_rate", "min_steps", "min_clips", "processes"):
            validate_option(getattr(self, name) > 0, name, "above 0")
        for name in ("margin", "weight_decay", "seed"):
            validate_option(getattr(self, name) >= 0, name, "0 or more")
        strides = self._FRAME_STRIDES
        validate_option(self.frame_stride in strides, "frame_stride", f"one of {strides}")
        for name in ("masking", "averaged_share"):
            validate_option(0 <= getattr(self, name) <= 1, name, "from 0 to 1")
        validate_option(self.min_chunk >= 2 * CONTEXT_FRAMES, "min_chunk", "30 frames or more")
        validate_option(self.max_chunk >= self.min_chunk, "max_chunk", "at least --min-chunk")


@dataclass(frozen=True)
class ResnetSettings(TdnnSettings):
    """The options of conf/resnet34.conf and conf/se_res2net.conf."""

    width: int = 16
    pooled_width: int = 256
    embedding_dim: int = 256
    epochs: float = 1.4
    batch_size: int = 48
    min_chunk: int = 80
    max_chunk: int = 140
    learning_rate: float = 0.012
    frame_stride: int = 4
    weight_decay: float = 0.1
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    bin_stride: int = 4
    heads: int = 4

    _FRAME_STRIDES = (1, 2, 3, 4)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_option(self.width % 4 == 0, "width", "a multiple of 4")
        validate_option(
            0 < len(self.blocks) <= 5 and min(self.blocks) > 0, "blocks", "1 to 5 counts"
        )
        validate_option(1 <= self.bin_stride <= 4, "bin_stride", "from 1 to 4")
        is_divisor = self.heads > 0 and self.pooled_width % self.heads == 0
        validate_option(is_divisor, "heads", "a divisor of --pooled-width")


@dataclass(frozen=True)
class IVectorSettings:
    """The options of conf/ivector.conf, documented in that file."""

    num_ceps: int = 20
    delta_order: int = 2
    components: int = 256
    ubm_frames: int = 500000
    ubm_passes: int = 20
    dim: int = 250
    passes: int = 5
    max_utterances: int = 20000
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("num_ceps", "ubm_frames", "ubm_passes", "passes", "max_utterances"):
            validate_option(getattr(self, name) > 0, name, "above 0")
        validate_option(0 <= self.delta_order <= 3, "delta_order", "from 0 to 3")
        validate_option(2 <= self.components <= 8192, "components", "from 2 to 8192")
        validate_option(2 <= self.dim <= 1000, "dim", "from 2 to 1000")
        validate_option(self.seed >= 0, "seed", "0 or more")
