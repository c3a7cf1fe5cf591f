"""The table of conditions. Each is a system, and a view of the audio for each side of a trial."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from bwe.audio import NARROWBAND_RATE
from bwe.augment import Narrow, Resample
from bwe.backend.compensation import SCORING_FILE
from bwe.extend import STUDENT
from bwe.pipe.views import ORIGINAL_VIEW, View
from bwe.recipe.plan.calls import CallSummary, NarrowbandSides
from bwe.recipe.plan.study import Study, read_diarised_lists
from bwe.recipe.plan.systems import System, get_data_name, get_embeddings_directory

KALDI_BACKEND = "kaldi"
ADAPTED = "adapted"
UNDIARISED = "undiarised"
"""The variant that embeds each call without diarisation, with its audio channels mixed."""
REAL = "real"
"""The channel name of audio that was recorded as narrowband."""
CONDITION_LETTERS = {"up": "AE", "shift": "BF", "lpas": "CG", "nbwe": "DH", "down": "I", "org": "J"}
SCENARIOS = {"both": NarrowbandSides.BOTH, "test": NarrowbandSides.ONE}
"""Maps each scenario to the subset of real-call trials that it scores."""
_MIXED_WIDEBAND_FRACTION = 0.5


class ConditionSide(NamedTuple):
    """One side of a trial: its view of the audio, and the system that embeds it."""

    view: View
    embedder: System

    def get_embeddings_directory(self, split: str) -> str:
        return get_embeddings_directory(self.embedder, get_data_name(split, self.view))

    def get_parties_directory(self, split: str) -> str:
        """Return the directory of the per-party embeddings, which is also their task name."""
        return f"{self.embedder.directory}/parties_{get_data_name(split, self.view)}"


@dataclass(frozen=True)
class Condition:
    base_name: str
    method: str
    scenario: str
    channel: str
    system: System
    enrol: View
    test: View
    scorer: str = "plda"
    narrowband_sides: NarrowbandSides = NarrowbandSides.NONE
    """Selects the subset of trials to score."""
    variants: tuple[str, ...] = ()
    """Differences from the paper's condition, such as `cosine`. Each adds a suffix to `name`."""
    backend: str = ""
    """Subdirectory of `system.directory` with an alternative back end; empty for the default."""
    student: System | None = None
    """If `method` is `STUDENT`, it embeds everything except wideband enrolments. With the `ADAPTED`
    variant, it provides the back end."""

    @property
    def name(self) -> str:
        return "+".join((self.base_name, *self.variants))

    @property
    def views(self) -> tuple[View, View]:
        return self.enrol, self.test

    @property
    def both_sides(self) -> tuple[ConditionSide, ConditionSide]:
        embedder = self.student if self.student and self.method == STUDENT else self.system
        is_wideband = not (self.enrol.is_processed or self.narrowband_sides)
        enrol_embedder = self.system if is_wideband else embedder
        return ConditionSide(self.enrol, enrol_embedder), ConditionSide(self.test, embedder)

    @property
    def backend_directory(self) -> str:
        if self.student and ADAPTED in self.variants:
            return self.student.directory
        return f"{self.system.directory}/{self.backend}".rstrip("/")

    @property
    def backend_task(self) -> str:
        if self.student and ADAPTED in self.variants:
            return f"train/{self.student.name}"
        return f"backend/{self.system.name}/{self.backend}".rstrip("/")

    def with_variant(self, variant: str) -> Condition:
        return replace(self, variants=(*self.variants, variant))

    def with_recentring(self) -> Condition:
        enrol, test = (replace(view, is_recentred=True) for view in self.views)
        return replace(self.with_variant("recentre"), enrol=enrol, test=test)


def get_wideband_system(study: Study) -> System:
    return System("wide", study.extractor)


def get_narrowband_system(study: Study) -> System | None:
    """Return the 8 kHz system (Down), or None if it is disabled or a pretrained model lacks it."""
    recipe = study.conf.recipe
    is_enabled = recipe.down and (not study.pretrained or "narrow" in study.pretrained)
    view = View(Narrow(recipe.channel[0]), name="8k")
    return System("narrow", study.extractor, view) if is_enabled else None


def get_student_system(study: Study) -> System | None:
    return System(STUDENT, study.extractor) if study.has_student else None


def get_mixed_systems(study: Study) -> dict[str, System]:
    """Return the systems trained on both bandwidths, by the method that extends their clips."""
    recipe, systems_by_method = study.conf.recipe, {}
    for method in recipe.mixed_methods if recipe.mixed_training else ():
        name = "mixed" if method == "up" else f"mixed-{method}"
        view = View(Narrow(recipe.channel[0]), (study.extenders[method],), name=name)
        systems_by_method[method] = System(name, study.extractor, view, _MIXED_WIDEBAND_FRACTION)
    return systems_by_method


def get_forensic_systems(study: Study) -> dict[str, System]:
    """Return the two systems of the forensic study, or none if it is disabled."""
    systems_by_name = {"xvector": get_wideband_system(study), "ivector": System("wide", "ivector")}
    return systems_by_name if study.conf.recipe.forensic_study else {}


def get_noise_systems(study: Study) -> dict[str, System]:
    """Return the noise study's two systems by training data, or none if it is disabled."""
    clean_system = System("clean", study.extractor, uses_augmentation=False)
    systems_by_name = {"clean": clean_system, "augmented": get_wideband_system(study)}
    return systems_by_name if study.conf.recipe.noise_study else {}


def list_systems(study: Study) -> list[System]:
    optional_systems = [
        system
        for get_systems in (get_mixed_systems, get_forensic_systems, get_noise_systems)
        for system in get_systems(study).values()
    ]
    systems = (get_wideband_system(study), get_narrowband_system(study), *optional_systems)
    return list(dict.fromkeys(filter(None, systems)))


def has_pretrained_backend(study: Study, system: System) -> bool:
    return bool(study.pretrained and study.pretrained[system.system_type].backend)


def list_trainable_systems(study: Study) -> list[System]:
    """Return the systems whose extractor or back end is trained on the train split."""
    if "train" not in study.splits:
        return []
    return [system for system in list_systems(study) if not has_pretrained_backend(study, system)]


def _select_scorer(study: Study, system: System) -> str:
    if study.pretrained and (backend_directory := study.pretrained[system.system_type].backend):
        return "adapted" if (backend_directory / SCORING_FILE).exists() else "plda"
    return "plda" if "train" in study.splits else "cosine"


def list_channels(study: Study) -> list[str]:
    """Return the channels that have trials. Conditions of the first have no name suffix."""
    call_summary = CallSummary.from_study(study)
    simulated = study.conf.recipe.channel if NarrowbandSides.NONE in call_summary.sides else ()
    real = [REAL] if any(call_summary.sides) else []
    return [*real, *simulated] if call_summary.lead else [*simulated, *real]


def _get_channel_suffix(study: Study, channel: str) -> str:
    return "" if channel == list_channels(study)[0] else f"-{channel}"


def build_channel_views(study: Study, channel: str) -> dict[str, View]:
    """Return the view of each method, and of `down`, through `channel`."""
    suffix = _get_channel_suffix(study, channel)
    transform = None if channel == REAL else Narrow(channel)
    views = {
        method: View(transform, (study.extenders[method],), name=method + suffix)
        for method in study.methods
    }
    views["down"] = View(
        transform, () if transform else (Resample(NARROWBAND_RATE),), name=f"8k{suffix}"
    )
    # The source data dirs already upsample real calls.
    return views if transform else views | {"up": ORIGINAL_VIEW}


def _build_channel_conditions(study: Study, channel: str) -> list[Condition]:
    suffix = _get_channel_suffix(study, channel)
    views = build_channel_views(study, channel)
    wideband_system = get_wideband_system(study)
    conditions = []
    methods = [*study.methods, STUDENT] if study.has_student else study.methods
    for scenario_index, (scenario, real_call_sides) in enumerate(SCENARIOS.items()):
        sides = real_call_sides if channel == REAL else NarrowbandSides.NONE
        for method in sorted(methods, key=lambda method: CONDITION_LETTERS.get(method, "Z")):
            name = (
                CONDITION_LETTERS[method][scenario_index]
                if method in CONDITION_LETTERS
                else f"{method}-{scenario}"
            )
            # Extenders leave wideband clips unchanged, so with real calls both sides use the view.
            test_view = views["up" if method == STUDENT else method]
            enrol_view = test_view if scenario == "both" or channel == REAL else ORIGINAL_VIEW
            condition = Condition(
                name + suffix, method, scenario, channel, wideband_system, enrol_view, test_view
            )
            conditions.append(replace(condition, narrowband_sides=sides))
    if narrowband_system := get_narrowband_system(study):
        view = views["down"]
        condition = Condition(
            f"I{suffix}", "down", "matched", channel, narrowband_system, view, view
        )
        sides = NarrowbandSides.BOTH if channel == REAL else NarrowbandSides.NONE
        conditions.append(replace(condition, narrowband_sides=sides))
    return conditions


def build_conditions(study: Study) -> list[Condition]:
    """Return the paper's conditions for each channel, followed by their variants."""
    recipe = study.conf.recipe
    wideband_system = get_wideband_system(study)
    call_summary = CallSummary.from_study(study)
    first_channel, *other_channels = list_channels(study)
    org = Condition(
        "J", "org", "matched", first_channel, wideband_system, ORIGINAL_VIEW, ORIGINAL_VIEW
    )
    conditions = [*_build_channel_conditions(study, first_channel), org]
    if student := get_student_system(study):  # Evaluates the student on wideband test audio.
        conditions.append(replace(org, base_name="student-wide", method=STUDENT))
    conditions += [
        condition
        for channel in other_channels
        for condition in _build_channel_conditions(study, channel)
    ]
    conditions = [
        replace(condition, scorer=_select_scorer(study, condition.system), student=student)
        for condition in conditions
        if condition.narrowband_sides in call_summary.sides
    ]
    has_adapted_scoring = student and (study.work_dir / student.directory / SCORING_FILE).exists()
    adapted_conditions = [
        replace(condition.with_variant(ADAPTED), scorer=ADAPTED)
        for condition in conditions
        if has_adapted_scoring
        and condition.scorer == "cosine"
        and condition.method in (STUDENT, "org")
    ]
    mixed_conditions = [
        replace(condition.with_variant(system.system_type), system=system)
        for system in get_mixed_systems(study).values()
        for condition in conditions
        if condition.system == wideband_system and condition.method != STUDENT
    ]
    kaldi_conditions = [
        replace(condition.with_variant(KALDI_BACKEND), backend=KALDI_BACKEND)
        for condition in conditions
        if study.kaldi and condition.system in list_trainable_systems(study)
    ]
    has_diarised_trials = "trials" in read_diarised_lists(study.work_dir, "eval")
    undiarised_conditions = [
        condition.with_variant(UNDIARISED) for condition in conditions if has_diarised_trials
    ]
    if recipe.cosine:
        conditions += [
            replace(c.with_variant("cosine"), scorer="cosine")
            for c in conditions
            if c.scorer != "cosine"
        ]
    if recipe.recentre:
        conditions += [
            condition.with_recentring()
            for condition in conditions
            if call_summary.can_recentre(condition.narrowband_sides)
        ]
    return (
        conditions
        + adapted_conditions
        + mixed_conditions
        + kaldi_conditions
        + undiarised_conditions
    )


def list_processed_views(study: Study) -> list[View]:
    """Return the views that have transforms, and so need a data dir. Includes the 8 kHz views."""
    views = (
        view
        for channel in list_channels(study)
        for view in build_channel_views(study, channel).values()
    )
    return [view for view in views if view.steps]
