"""The conf files of a run, as dataclasses."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from bwe.adapt.settings import AdaptSettings
from bwe.augment import CHANNELS, DISTORTIONS
from bwe.backend import BackendSettings
from bwe.embed.settings import IVectorSettings, ResnetSettings, TdnnSettings
from bwe.enhance.settings import EnhanceSettings
from bwe.errors import BweError
from bwe.extend import METHODS
from bwe.extend.cvae.settings import CvaeSettings
from bwe.features import EnergyVad, Fbank, Mfcc, Normaliser
from bwe.metrics.mos import PREDICTORS
from bwe.recipe.corpora.demo import DemoSettings
from bwe.recipe.corpora.locations import DIRECTORY_NAMES, CorporaSettings
from bwe.util.files import read_numbered_lines
from bwe.util.options import (
    Options,
    added_option,
    build_settings,
    format_suggestion,
    get_field_types,
    make_paths_absolute,
    read_options,
    require_choice,
    validate_option,
)


@dataclass(frozen=True)
class RecipeSettings:
    """The options of conf/recipe.conf, which documents them."""

    channel: tuple[str, ...] = ("plain",)
    recentre: bool = True
    cosine: bool = True
    down: bool = True
    mixed_training: bool = False
    mixed_methods: tuple[str, ...] = ("up",)
    quality_clips: int = 160
    report_audio: bool = False
    reducer_study: bool = False
    forensic_study: bool = False
    noise_study: bool = False
    noise_snrs: tuple[int, ...] = (20, 15, 10, 5, 0)
    mos: str = "dnsmos"
    mos_clips: int = 24
    adaptation_clips: int = 2000
    calibration_clips: int = 600
    audio_channel: int = added_option(0)
    skip_bad_clips: bool = added_option(False)

    def __post_init__(self) -> None:
        for channel in self.channel or ("",):
            require_choice("--channel", channel, CHANNELS)
        validate_option(
            len(set(self.channel)) == len(self.channel), "channel", "a list with no repeats"
        )
        for method in self.mixed_methods:
            require_choice("--mixed-methods", method, METHODS)
        validate_option(
            0 <= self.audio_channel <= 9999, "audio_channel", "from 1 to 9999, or 0 for none"
        )
        validate_option(self.quality_clips >= 1, "quality_clips", "1 or more")
        validate_option(self.mos_clips >= 1, "mos_clips", "1 or more")
        require_choice("--mos", self.mos, ("none", *PREDICTORS))
        validate_option(
            all(abs(snr) <= 60 for snr in self.noise_snrs), "noise_snrs", "from -60 to 60"
        )
        for name in ("adaptation_clips", "calibration_clips"):
            validate_option(0 <= getattr(self, name) <= 5000, name, "from 0 to 5000")

    @property
    def enabled_studies(self) -> list[str]:
        """The enabled optional studies, by the names of their result tables."""
        is_enabled = self.reducer_study, self.forensic_study, self.noise_study
        return list(compress(("reducers", "forensic", "noise"), is_enabled))


@dataclass(frozen=True)
class AugmentSettings:
    """The options of conf/augment.conf, which documents them."""

    speeds: tuple[float, ...] = (0.8, 0.9, 1.1, 1.2)
    kinds: tuple[str, ...] = DISTORTIONS
    copies: int = 2
    seed: int = 0
    max_copies: int = added_option(0)

    def __post_init__(self) -> None:
        validate_option(
            all(0.5 <= speed <= 2 and speed != 1 for speed in self.speeds),
            "speeds",
            "0.5 to 2, and not 1",
        )
        for augmentation_type in self.kinds:
            require_choice("--kinds", augmentation_type, DISTORTIONS)
        validate_option(0 <= self.copies <= 100, "copies", "from 0 to 100")
        validate_option(self.seed >= 0, "seed", "0 or more")
        validate_option(self.max_copies >= 0, "max_copies", "0 or more")


@dataclass(frozen=True)
class Conf:
    """One field per file in conf/, except bwe.conf."""

    recipe: RecipeSettings
    augment: AugmentSettings
    mfcc: Mfcc
    mfcc_8k: Mfcc
    vad: EnergyVad
    normalise: Normaliser
    normalise_fbank: Normaliser
    tdnn: TdnnSettings
    ivector: IVectorSettings
    resnet34: ResnetSettings
    se_res2net: ResnetSettings
    fbank: Fbank
    fbank_8k: Fbank
    backend: BackendSettings
    cvae: CvaeSettings
    enhance: EnhanceSettings
    adapt: AdaptSettings
    demo: DemoSettings
    corpora: CorporaSettings

    @classmethod
    def read(cls, conf_dirs: Sequence[Path], recipe_overrides: Options | None = None) -> Conf:
        """Read `conf_dirs` in increasing order of precedence, then apply `recipe_overrides`."""
        known_names = [f"{name}.conf" for name in (*get_field_types(cls), "bwe")]
        for conf_dir in conf_dirs:
            for path in conf_dir.iterdir():
                is_unknown = path.suffix == ".conf" and path.name not in known_names
                if is_unknown and not _is_grid_conf(path):
                    raise BweError(
                        f"{path}: unknown conf file; {format_suggestion(path.name, known_names)}"
                    )
        options = {
            name: read_options(*find_conf_files(conf_dirs, name)) for name in get_field_types(cls)
        }
        options["recipe"] |= recipe_overrides or {}
        options["corpora"] = make_paths_absolute(options["corpora"], DIRECTORY_NAMES)
        return cls(
            **{
                name: build_settings(settings_class, options[name])
                for name, settings_class in get_field_types(cls).items()
            }
        )


def _is_grid_conf(path: Path) -> bool:
    return any(line.split()[0] == "command" for _, line in read_numbered_lines(path))


def find_conf_files(conf_dirs: Sequence[Path], name: str) -> list[Path]:
    """Return the path of `name`.conf in each of `conf_dirs` that has one."""
    return [path for conf_dir in conf_dirs if (path := conf_dir / f"{name}.conf").exists()]
