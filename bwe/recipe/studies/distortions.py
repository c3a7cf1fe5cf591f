"""The noise study's conditions, and the noises that are held out from training for it."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from bwe.audio import WIDEBAND_RATE, Transform
from bwe.augment import Mix, NoiseCorpus, Reverb
from bwe.augment.transforms import load_noise
from bwe.pipe.views import View
from bwe.recipe.plan.conditions import Condition, get_noise_systems
from bwe.recipe.plan.study import Study

ROOM_SIZES = ("small-room", "large-room")
ENHANCERS = ("none", "mask", "dae")
_HOLD_OUT_STRIDE = 3  # Every third file is held out.


class Distortion(NamedTuple):
    """A noise type at an SNR, or one of `ROOM_SIZES`. An empty `noise_type` is clean audio."""

    noise_type: str = ""
    snr_db: int | None = None

    @property
    def name(self) -> str:
        return f"{self.noise_type or 'org'}{'' if self.snr_db is None else self.snr_db}"


@dataclass(frozen=True, kw_only=True)
class NoisyView(View):
    """A view with transforms sampled per clip. `enhancer` names a model that the study trains."""

    distortion: Distortion
    enhancer: str

    @property
    def is_processed(self) -> bool:
        return bool(self.distortion.noise_type or self.enhancer)


@dataclass(frozen=True, kw_only=True)
class NoiseCondition(Condition):
    """Both sides of a trial are corrupted, and enhanced by `method`."""

    test: NoisyView
    training_mode: str


def list_distortions(study: Study) -> list[Distortion]:
    noise_types, snrs_db = study.conf.augment.kinds, study.conf.recipe.noise_snrs
    additive_types = [noise_type for noise_type in noise_types if noise_type != "reverb"]
    additive = [Distortion(*pair) for pair in product(additive_types, snrs_db)]
    room_sizes = ROOM_SIZES if "reverb" in noise_types else ()
    return [Distortion(), *additive, *map(Distortion, room_sizes)]


def format_enhancer_name(enhancer: str, training_mode: str) -> str:
    """Return the model name: one mask per `training_mode`, and a single autoencoder."""
    return f"mask-{training_mode}" if enhancer == "mask" else enhancer


def list_noise_conditions(study: Study) -> list[NoiseCondition]:
    conditions = []
    for (training_mode, system), distortion, enhancer in product(
        get_noise_systems(study).items(), list_distortions(study), ENHANCERS
    ):
        model_name = "" if enhancer == "none" else format_enhancer_name(enhancer, training_mode)
        view_name = f"{distortion.name}_{model_name}" if model_name else distortion.name
        view = NoisyView(name=view_name, distortion=distortion, enhancer=model_name)
        name = f"{distortion.name}+{enhancer}+{training_mode}"
        conditions.append(
            NoiseCondition(
                name, enhancer, "both", "", system, view, test=view, training_mode=training_mode
            )
        )
    return conditions


def split_train_test(paths: list[str]) -> tuple[list[str], list[str]]:
    """Split `paths` into training paths and test paths."""
    train_paths = [path for index, path in enumerate(paths) if index % _HOLD_OUT_STRIDE != 1]
    return train_paths, paths[1::_HOLD_OUT_STRIDE]


def split_by_room_size(rir_paths: list[str]) -> dict[str, list[str]]:
    """Split room impulse responses into halves by the centre time of the energy after the peak."""

    def compute_centre_time(path: str) -> float:
        response = load_noise(path, WIDEBAND_RATE)
        energy = response[abs(response).argmax() :] ** 2
        return float(np.arange(len(energy)) @ energy / energy.sum())

    paths, half_count = sorted(rir_paths, key=compute_centre_time), len(rir_paths) // 2
    halves = paths[: len(paths) - half_count], paths[half_count:]
    return dict(zip(ROOM_SIZES, halves, strict=True))


def sample_corruption(
    distortion: Distortion, noise_paths: dict[str, list[str]], rng: np.random.Generator
) -> tuple[Transform, ...]:
    """Sample the transforms of one clip.

    `noise_paths` maps each noise type and room size to its test files.
    """
    noise_type, snr_db = distortion
    if not noise_type:
        return ()
    if snr_db is None:
        return (Reverb(noise_paths[noise_type][rng.integers(len(noise_paths[noise_type]))]),)
    steps = NoiseCorpus(noise_paths).sample_transforms(noise_type, rng)
    mix_steps = [step for step in steps if isinstance(step, Mix)]
    # Each noise is scaled relative to the mix so far, so the factors (1 + ratio) multiply.
    noise_to_signal_ratio = (1 + 10 ** (-snr_db / 10)) ** (1 / len(mix_steps)) - 1
    step_snr_db = round(float(-10 * np.log10(noise_to_signal_ratio)), 3)
    return tuple(Mix(step.file, step_snr_db, step.start) for step in mix_steps)
