"""Stage 9: the adaptation and calibration sets that `bwe compare` uses."""

from pathlib import Path
from typing import NamedTuple

from bwe.extend import METHODS, compute_extender_identity
from bwe.features import speech
from bwe.forensic import sets
from bwe.forensic.embedder import Embedder
from bwe.forensic.sources import subsample_by_speaker
from bwe.forensic.stored import SPLITS, STORED_SETS, save_set
from bwe.models.load import load_extractor
from bwe.pipe.sources import list_sources
from bwe.pipe.transforms import get_pipe_versions
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.conditions import get_wideband_system, list_trainable_systems
from bwe.recipe.plan.systems import get_data_name, get_embeddings_directory
from bwe.recipe.plan.trial_sets import TrialSet
from bwe.util.progress import Progress


class CompareSetSpec(NamedTuple):
    set_name: str
    max_clips: int
    """With 0, no set is written, and that of an earlier run is removed."""


class CompareSets(Step[CompareSetSpec]):
    @property
    def method(self) -> str:
        """The first built-in method other than `up`.

        With a pretrained extractor it is `up`, since extension may degrade its accuracy.
        """
        builtin_methods = [
            method for method in self.study.methods if method != "up" and method in METHODS
        ]
        return builtin_methods[0] if builtin_methods and not self.study.pretrained else "up"

    def list_tasks(self) -> list[Task[CompareSetSpec]]:
        study, recipe, system = self.study, self.conf.recipe, get_wideband_system(self.study)
        extender = compute_extender_identity(study.extenders[self.method])
        versions = [get_pipe_versions(), extender, sets.VERSION, speech.get_detector_identity()]
        tasks = []
        for spec in (
            CompareSetSpec("calibration", recipe.calibration_clips),
            CompareSetSpec("adaptation", recipe.adaptation_clips),
        ):
            # The fingerprint of eval's embeddings covers the extractor and front-end versions.
            dependencies = [
                get_embeddings_directory(system, get_data_name("eval", self.conditions[0].test))
            ]
            if spec.set_name == "calibration" and "dev" in study.splits:
                dependencies += ["data/dev", "trials/dev"]
            elif spec.set_name == "adaptation" and system in list_trainable_systems(study):
                dependencies += ["data/train"]
            else:
                spec = spec._replace(max_clips=0)
            name = f"compare/{system.name}/{spec.set_name}"
            directory = f"{system.directory}/{STORED_SETS}"
            tasks.append(
                Task(
                    name,
                    directory,
                    spec,
                    [self.method, versions, spec.max_clips],
                    tuple(dependencies),
                )
            )
        return tasks

    def run_task(
        self, task: Task[CompareSetSpec], output_directory: Path, progress: Progress
    ) -> None:
        set_name, max_clips = task.payload
        if not max_clips:
            return
        split = SPLITS[set_name]
        sources = list_sources(self.work_dir / "data" / split)
        if split == "dev":  # Its trials exclude the speakers that the extenders were trained on.
            dev = TrialSet(self.work_dir, "dev")
            trial_utts = set(dev.trials.ids).union(*dev.index.models.values())
            if dev.is_diarised:  # A calibration clip must contain one speaker.
                trial_utts -= set(dev.trials.test)
            sources = [
                s._replace(speaker=dev.speakers[s.key]) for s in sources if s.key in trial_utts
            ]
        extractor = load_extractor(self.work_dir / get_wideband_system(self.study).directory)
        embedder = Embedder(extractor, self.study.extenders[self.method], self.method)
        origin = f"the recipe's {split} split"
        sources = subsample_by_speaker(sources, max_clips)
        clips = sets.ClipSet(set_name, origin, embedder, sources, progress)
        save_set(clips, output_directory, synthetic=self.study.is_synthetic)
        if skipped_utts := clips.speechless_keys:
            self.add_note(
                f"`bwe compare` skips these clips, which have no speech: {' '.join(skipped_utts)}"
            )
