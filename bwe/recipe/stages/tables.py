"""End of stages 7 and 8: the error rate tables and the quality table."""

from pathlib import Path

import numpy as np

from bwe.data.trials import read_scores
from bwe.metrics.detection import (
    ERROR_RATE_LABELS,
    TARGET_PRIORS,
    compute_error_rates,
    find_threshold,
)
from bwe.metrics.quality import QUALITY_METRICS
from bwe.recipe.corpora import exclusions
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import EER_TASK, RESULTS_DIRECTORY, Task, TaskCache
from bwe.recipe.plan.calls import NarrowbandSides
from bwe.recipe.plan.conditions import Condition, get_narrowband_system
from bwe.recipe.plan.study import Study
from bwe.recipe.plan.trial_sets import TrialSet, partition_trial_sets, read_speaker_labels
from bwe.recipe.report import results, summary
from bwe.recipe.stages.quality import get_quality_directory, get_quality_views
from bwe.recipe.stages.score import get_scores_directory, read_metrics
from bwe.util.files import write_lines
from bwe.util.progress import Progress

_COLUMNS = [
    "condition",
    "method",
    "scenario",
    *results.list_interval_columns("eer", *TARGET_PRIORS, "vs_up", "gap_closed", "vs_recentred_up"),
    "variant",
    "channel",
    "speech",
    "engine",
    "extractor",
    *results.list_interval_columns(*ERROR_RATE_LABELS),
    "threshold",
    "scorer",
    "targets",
    "nontargets",
]


class EerTable(Step[None]):
    version = 2

    def list_tasks(self) -> list[Task[None]]:
        dependencies = (*map(get_scores_directory, self.conditions), exclusions.TASK_NAME)
        other_table_ids = [
            TaskCache(Study.load(work_dir)).read_record(EER_TASK).get("id")
            for work_dir in self.study.other_work_dirs.values()
        ]
        settings = [dependencies, self.study.model_name, other_table_ids]
        return [Task(EER_TASK, RESULTS_DIRECTORY, None, settings, dependencies)]

    def run_task(self, task: Task[None], output_directory: Path, progress: Progress) -> None:
        for subsets in partition_trial_sets(self.study).values():
            first_subset = next(iter(subsets.values()))
            file_name = (
                "eer_dev.tsv" if first_subset.split == "dev" else f"eer{first_subset.label}.tsv"
            )
            results.write_tsv(output_directory / file_name, _COLUMNS, self._build_rows(subsets))
            lines = (output_directory / file_name).read_text("utf-8").splitlines()
            for work_dir in self.study.other_work_dirs.values():
                if (path := work_dir / RESULTS_DIRECTORY / file_name).exists():
                    lines += path.read_text("utf-8").splitlines()[1:]
            write_lines(output_directory / file_name, lines)
        table = summary.build_eer_table(results.read_tsv(output_directory / "eer.tsv"))
        write_lines(output_directory / "eer.md", summary.format_markdown(table))
        write_lines(output_directory / "eer.tex", summary.format_latex(table))
        exclusions.write_results(self.work_dir / "data", self.study.test_splits, output_directory)

    def _build_rows(self, subsets: dict[NarrowbandSides, TrialSet]) -> list[results.Row]:
        cells_by_condition = {
            condition: self._describe_condition(condition)
            | read_metrics(self.work_dir, condition, subsets[condition.narrowband_sides].name)
            for condition in self.conditions
            if condition.narrowband_sides in subsets
        }
        org_conditions = {
            condition.variants: condition
            for condition in cells_by_condition
            if condition.method == "org"
        }
        up_cells = {
            (c.channel, c.scenario, c.variants): cells_by_condition[c]
            for c in cells_by_condition
            if c.method == "up"
        }
        thresholds = {
            variants: find_threshold(
                self._read_scores(org, subsets), subsets[org.narrowband_sides].trials.is_target
            )
            for variants, org in org_conditions.items()
        }
        for condition, cells in cells_by_condition.items():
            org = org_conditions.get(condition.variants)
            subset = subsets[condition.narrowband_sides]
            if org and org.system == condition.system:  # Down's scores have a different scale.
                cells["threshold"] = f"{(threshold := thresholds[condition.variants]):.6f}"
                errors = compute_error_rates(
                    subset.trials, self._read_scores(condition, subsets), threshold, subset.speakers
                )
                cells |= errors.to_summary()
            if condition.scenario == "matched" or condition.method == "up":
                continue
            paired_org_cells = (
                cells_by_condition[org]
                if org and org.narrowband_sides == condition.narrowband_sides
                else None
            )
            # Adapted scoring is part of the student method, so its baseline is UP with no variant.
            group = condition.channel, condition.scenario
            if baseline := up_cells.get((*group, condition.variants)):
                cells |= results.compare_with_baselines(cells, baseline, paired_org_cells)
            else:
                cells |= results.compare_with_baselines(cells, up_cells[*group, ()], None)
            if recentred := up_cells.get((*group, condition.with_recentring().variants)):
                cells |= results.compute_eer_difference("vs_recentred_up", cells, recentred)
        table = list(cells_by_condition.values())
        if self.conf.recipe.down and not get_narrowband_system(self.study) and () in org_conditions:
            down_cells = {"condition": "I", "method": "down"}  # The pretrained model has no Down.
            table.insert(
                list(cells_by_condition).index(org_conditions[()]),
                self._describe_condition(org_conditions[()]) | down_cells,
            )
        return table

    def _describe_condition(self, condition: Condition) -> results.Row:
        return {
            "condition": condition.name,
            "method": condition.method,
            "scenario": condition.scenario,
            "variant": "+".join(condition.variants) or "paper",
            "channel": condition.channel,
            "scorer": condition.scorer,
            "speech": self.study.speech_type,
            "engine": self.study.engine,
            "extractor": self.study.model_name,
        }

    def _read_scores(
        self, condition: Condition, subsets: dict[NarrowbandSides, TrialSet]
    ) -> np.ndarray:
        subset = subsets[condition.narrowband_sides]
        return read_scores(
            self.work_dir / get_scores_directory(condition) / f"{subset.name}.scores", subset.trials
        )


class QualityTable(Step[None]):
    def list_tasks(self) -> list[Task[None]]:
        views = get_quality_views(self.study)
        dependencies = tuple(map(get_quality_directory, views.values()))
        settings = [dependencies, list(views)]
        return [Task("results/quality", RESULTS_DIRECTORY, None, settings, dependencies)]

    def run_task(self, task: Task[None], output_directory: Path, progress: Progress) -> None:
        utt2spk, rows = read_speaker_labels(self.work_dir / "data/eval"), []
        for (channel, method), view in get_quality_views(self.study).items():
            row: results.Row = {
                "method": method,
                "speech": self.study.speech_type,
                "channel": channel,
            }
            for metric in QUALITY_METRICS:
                table_path = self.work_dir / get_quality_directory(view) / "utt2quality"
                values = results.read_clip_values(table_path, metric)
                row |= results.compute_bootstrap_mean(metric, values, utt2spk)
                row[f"{metric}_clips"] = len(values)
            rows.append(row)
        count_columns = [f"{metric}_clips" for metric in QUALITY_METRICS]
        columns = [
            "method",
            *results.list_interval_columns(*QUALITY_METRICS),
            *count_columns,
            "speech",
            "channel",
        ]
        results.write_tsv(output_directory / "quality.tsv", columns, rows)
