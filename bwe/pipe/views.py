"""A view: the channel, transforms and centring that are applied to a recording before scoring."""

from dataclasses import dataclass, field

from bwe.audio import Audio, Transform
from bwe.augment import Narrow
from bwe.pipe.transforms import apply_steps


@dataclass(frozen=True)
class View:
    """Applies `channel` and then `transforms`. With neither, the audio is unchanged."""

    channel: Narrow | None = None
    transforms: tuple[Transform, ...] = ()
    is_recentred: bool = False
    """Whether to subtract the mean embedding of other clips in this view, not the back end's."""
    name: str = field(default="org", compare=False)
    """A label for directory names. It is never parsed."""

    @property
    def steps(self) -> tuple[Transform, ...]:
        """The pipe steps: `channel`, if set, and `transforms`."""
        return (self.channel, *self.transforms) if self.channel else self.transforms

    @property
    def is_processed(self) -> bool:
        return bool(self.steps)

    def __call__(self, audio: Audio) -> Audio:
        """Return the audio that a `Pipe` with `steps` outputs."""
        return apply_steps(audio, *self.steps)


ORIGINAL_VIEW = View()
