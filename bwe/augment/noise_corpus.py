"""Random draws of rooms, noise, music and babble, at the SNRs of Kaldi's x-vector recipe."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bwe.audio import Transform, list_audio_paths
from bwe.augment.transforms import Mix, Reverb

DISTORTION_DIRECTORIES = {"reverb": "rirs", "noise": "noise", "music": "music", "babble": "babble"}
DISTORTIONS = tuple(DISTORTION_DIRECTORIES)
_SNRS_DB = {"noise": (15, 10, 5, 0), "music": (15, 10, 8, 5), "babble": (20, 17, 15, 13)}


@dataclass(frozen=True)
class NoiseCorpus:
    """The paths of impulse responses and noise recordings, for each of `DISTORTIONS`."""

    files: dict[str, list[str]]

    @classmethod
    def from_directory(cls, root: Path) -> NoiseCorpus:
        """List the audio files in each of `DISTORTION_DIRECTORIES` that exists under `root`."""
        files = {
            distortion: list(map(str, list_audio_paths(root / name)))
            for distortion, name in DISTORTION_DIRECTORIES.items()
            if (root / name).is_dir()
        }
        return cls(files)

    @property
    def distortions(self) -> list[str]:
        return [distortion for distortion in DISTORTIONS if self.files.get(distortion)]

    def sample_transforms(self, distortion: str, rng: np.random.Generator) -> tuple[Transform, ...]:
        """Return the transforms for one randomly distorted copy of a clip."""
        files = self.files[distortion]
        if distortion == "reverb":
            return (Reverb(files[rng.integers(len(files))]),)
        return tuple(
            Mix(
                files[rng.integers(len(files))],
                snr=_SNRS_DB[distortion][rng.integers(4)],
                start=int(rng.integers(1000)) / 1000,
                gap=1 if distortion == "noise" else 0,
            )
            for _ in range(rng.integers(3, 8) if distortion == "babble" else 1)
        )
