"""All settings of one run: read from conf/ once, then stored in the work dir for the jobs."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bwe.embed.extractor import Extractor
from bwe.embed.frame_extractor import FrameExtractor, FrontEnd
from bwe.embed.kinds import find_extractor_class
from bwe.errors import BweError
from bwe.extend import METHODS, STUDENT, Extender, External, get_extender_class, read_config
from bwe.models.load import load_extractor
from bwe.models.work_dir import FORMAT_VERSION, SETTINGS_FILE, read_stored_settings
from bwe.recipe.plan.settings import Conf, find_conf_files
from bwe.recipe.plan.systems import PretrainedPaths, System
from bwe.util.files import write_lines
from bwe.util.options import Options, from_args, get_field_types, to_args

JOBS_LOCK_FILE = ".jobs/lock"
STEP_STATE_DIRECTORY = ".tmp/steps"
DEMO_CORPUS = "data/synthetic_voices"
SPLITS_FILE = "data/splits"
DIARISED_LISTS_FILE = "diarised_lists"
"""A file in a split's data dir that names the trial lists with multi-speaker test files."""
_PATH_FIELDS = ("corpus", "kaldi", "start")


def format_name_with_hash(path: Path) -> str:
    return f"{path.name}-{zlib.crc32(bytes(path)) % 0x10000:04x}"


def read_diarised_lists(work_dir: Path, split: str) -> list[str]:
    path = work_dir / "data" / split / DIARISED_LISTS_FILE
    return path.read_text().split() if path.exists() else []


@dataclass(frozen=True, eq=False)
class Study:
    """A work dir and its settings. `corpus` is None for the demo's synthetic speakers."""

    work_dir: Path
    corpus: Path | None
    eg: str
    extractor: str
    pretrained: dict[str, PretrainedPaths]
    """The pretrained extractors, by system type. If non-empty, no extractor is trained."""
    kaldi: Path | None
    """Kaldi's root directory under `--engine kaldi`; otherwise None."""
    conf: Conf
    methods: tuple[str, ...]
    """The methods to score, `up` first."""
    extenders: dict[str, Extender]
    """The extenders of `methods`, and of any methods used only for mixed training data."""
    has_student: bool
    student_model: str
    """An output directory of `bwe adapt`. If empty, the recipe adapts the extractor."""
    start: Path | None = None
    """The base directory of relative paths in a corpus of Kaldi data dirs."""
    models: dict[str, str] = field(default_factory=dict)
    """The --extractor value of each model in the tables, by name. The first is this study's."""

    @classmethod
    def from_conf_dirs(
        cls,
        conf_dirs: Sequence[Path],
        bwe_config: Path | None,
        recipe_overrides: Options,
        **options: Any,
    ) -> Study:
        """Read and validate every conf file. `recipe_overrides` overrides recipe.conf."""
        conf = Conf.read(conf_dirs, recipe_overrides)
        config = read_config(
            *find_conf_files(conf_dirs, "bwe"), *([bwe_config] if bwe_config else [])
        )
        methods = tuple(dict.fromkeys(("up", *(m for m in config.methods if m != STUDENT))))
        mixed_methods = conf.recipe.mixed_methods if conf.recipe.mixed_training else ()
        extenders = {method: config.build_extender(method) for method in (*methods, *mixed_methods)}
        return cls(
            **options,
            conf=conf,
            methods=methods,
            extenders=extenders,
            has_student=STUDENT in config.methods,
            student_model=config.student_model,
        )

    @property
    def model_name(self) -> str:
        return next(iter(self.models), self.extractor)

    @property
    def other_work_dirs(self) -> dict[str, Path]:
        """The nested work dir of each of `models` except the first, by name."""
        return {
            name: self.work_dir / "models" / format_name_with_hash(Path(extractor))
            for name, extractor in list(self.models.items())[1:]
        }

    @property
    def is_synthetic(self) -> bool:
        return self.corpus is None

    @property
    def corpus_directory(self) -> Path:
        return self.corpus or self.work_dir / DEMO_CORPUS

    @property
    def speech_type(self) -> str:
        """`synthetic` or `real`: the `speech` column of the result tables."""
        return "synthetic" if self.is_synthetic else "real"

    @property
    def engine(self) -> str:
        return "kaldi" if self.kaldi else "native"

    @cached_property
    def splits(self) -> list[str]:
        """The splits among train, dev and eval that stage 0 found or created."""
        return (self.work_dir / SPLITS_FILE).read_text().split()

    @property
    def test_splits(self) -> list[str]:
        return [split for split in ("eval", "dev") if split in self.splits]

    def get_extractor_class(self, system: System) -> type[Extractor]:
        return system.trained_extractor_class or find_extractor_class(
            self.pretrained[system.system_type].model
        )

    @cached_property
    def stores_features(self) -> bool:
        return all(
            issubclass(find_extractor_class(paths.model), FrameExtractor)
            for paths in self.pretrained.values()
        )

    @cached_property
    def pretrained_extractors(self) -> dict[str, Extractor]:
        return {
            system_type: load_extractor(paths.model)
            for system_type, paths in self.pretrained.items()
        }

    def get_front_end(self, system: System) -> FrontEnd:
        """Return the front end of `system`.

        A pretrained extractor keeps its stored front end, except that --dither=0 also applies.
        """
        conf, is_narrowband = self.conf, system.system_type == "narrow"
        if extractor_class := system.trained_extractor_class:
            settings, features, features_8k, normaliser = (
                getattr(conf, conf_name) for conf_name in extractor_class.conf_files
            )
            normaliser = extractor_class.resolve_normaliser(normaliser, settings)
            return FrontEnd(features_8k if is_narrowband else features, conf.vad, normaliser)
        extractor = self.pretrained_extractors[system.system_type]
        assert isinstance(extractor, FrameExtractor)
        front_end = extractor.front_end
        if (conf.mfcc_8k if is_narrowband else conf.mfcc).dither:
            return front_end
        return replace(front_end, features=replace(front_end.features, dither=0))

    def to_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "corpus": self.corpus and str(self.corpus),
            "start": self.start and str(self.start),
            "eg": self.eg,
            "extractor": self.extractor,
            "models": self.models,
            "brought": {
                system_type: {name: path and str(path) for name, path in paths._asdict().items()}
                for system_type, paths in self.pretrained.items()
            },
            "kaldi": self.kaldi and str(self.kaldi),
            "conf": {f.name: to_args(getattr(self.conf, f.name)) for f in fields(self.conf)},
            "methods": list(self.methods),
            "has_student": self.has_student,
            "student_model": self.student_model,
            "extenders": {method: to_args(extender) for method, extender in self.extenders.items()},
        }

    def save(self) -> None:
        write_lines(self.work_dir / SETTINGS_FILE, [json.dumps(self.to_json(), indent=1)])

    @classmethod
    def load(cls, work_dir: Path) -> Study:
        settings = read_stored_settings(work_dir)
        if settings.get("version") != FORMAT_VERSION:
            raise BweError(f"{work_dir}: is not set up for this release; start it with ./run.sh")
        return cls.from_json(work_dir, settings)

    @classmethod
    def from_json(cls, work_dir: Path, settings: dict[str, Any]) -> Study:
        location = str(work_dir / SETTINGS_FILE)
        conf = {
            name: from_args(settings_class, settings["conf"][name], location)
            for name, settings_class in get_field_types(Conf).items()
        }
        extenders = {
            method: from_args(
                get_extender_class(method) if method in METHODS else External, args, location
            )
            for method, args in settings["extenders"].items()
        }
        pretrained = {
            system_type: PretrainedPaths(
                **{name: path and Path(path) for name, path in model_paths.items()}
            )
            for system_type, model_paths in settings["brought"].items()
        }
        paths = {
            name: Path(settings[name]) if settings.get(name) else None for name in _PATH_FIELDS
        }
        return cls(
            work_dir=work_dir,
            eg=settings["eg"],
            extractor=settings["extractor"],
            pretrained=pretrained,
            conf=Conf(**conf),
            methods=tuple(settings["methods"]),
            extenders=extenders,
            has_student=settings["has_student"],
            student_model=settings["student_model"],
            models=settings.get("models", {}),
            **paths,
        )
