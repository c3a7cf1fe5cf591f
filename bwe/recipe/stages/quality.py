"""Stage 8: PESQ, STOI and LSD of each method, on clips sampled evenly from eval."""

from collections.abc import Mapping

from bwe.audio import Audio
from bwe.metrics.quality import quality
from bwe.pipe.transforms import get_pipe_versions
from bwe.pipe.views import View
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan import calls
from bwe.recipe.plan.conditions import REAL, build_channel_views, list_channels
from bwe.recipe.plan.study import Study
from bwe.recipe.plan.systems import get_data_name
from bwe.recipe.stages.clip_metrics import MeasureClips, ParallelDataDirs
from bwe.util.sampling import subsample_evenly


def get_quality_directory(view: View) -> str:
    """Return the directory of a view's `utt2quality`, which is also its task name."""
    return f"exp/quality/{view.name}"


def get_quality_views(study: Study) -> dict[tuple[str, str], View]:
    """Return the views by (channel, method). Real calls are omitted: they have no reference."""
    return {
        (channel, method): build_channel_views(study, channel)[method]
        for channel in list_channels(study)
        for method in study.methods
        if channel != REAL
    }


class Quality(MeasureClips):
    table_name = "utt2quality"

    def list_tasks(self) -> list[Task[ParallelDataDirs]]:
        settings = [self.conf.recipe.quality_clips, get_pipe_versions()]
        tasks = list[Task[ParallelDataDirs]]()
        for view in get_quality_views(self.study).values():
            directory = get_quality_directory(view)
            data_dirs = ("data/eval", f"data/{get_data_name('eval', view)}")
            tasks.append(Task(directory, directory, data_dirs, settings, data_dirs))
        return tasks

    def select_utts(self, utts: list[str]) -> list[str]:
        narrowband_utts = calls.read_narrowband_clips(self.study, "eval")
        return subsample_evenly(
            [u for u in utts if u not in narrowband_utts], self.conf.recipe.quality_clips
        )

    def measure_clip(self, *audio_versions: Audio) -> Mapping[str, float | None]:
        return quality(*audio_versions)
