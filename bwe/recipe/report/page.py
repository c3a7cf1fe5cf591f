"""Stage 9: report.html, a self-contained file with no external links."""

from pathlib import Path
from typing import Any

import numpy as np

from bwe.audio import Audio, encode_audio
from bwe.backend.calibration import Calibration
from bwe.backend.transforms import apply_lda
from bwe.data import DataDir, read_table
from bwe.data.ark import read_array
from bwe.data.trials import read_scores
from bwe.embed.kinds import get_trainable_extractor_classes
from bwe.extend import METHODS
from bwe.metrics.quality import QUALITY_METRICS
from bwe.models.load import load_scorer
from bwe.pipe.data_dirs import build_utterance_pipe
from bwe.pipe.views import View
from bwe.recipe.corpora import exclusions
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import RESULTS_DIRECTORY, Task
from bwe.recipe.plan import calls
from bwe.recipe.plan.conditions import REAL, Condition, get_wideband_system, list_channels
from bwe.recipe.plan.systems import get_data_name, get_embeddings_directory
from bwe.recipe.plan.trial_sets import partition_trial_sets, read_speaker_labels
from bwe.recipe.report import results, summary
from bwe.recipe.report.headline import format_headlines
from bwe.recipe.stages.mos import is_mos_enabled
from bwe.recipe.stages.quality import get_quality_directory, get_quality_views
from bwe.recipe.stages.score import get_scores_directory, read_metrics
from bwe.util.progress import Progress
from bwe.util.sampling import subsample_evenly

_EXAMPLE_SECONDS = 5
_TSNE_SPEAKER_COUNT, _TSNE_CLIPS_PER_SPEAKER = 8, 10
type ScoresByCondition = dict[str, tuple[np.ndarray, np.ndarray]]
"""The (target, non-target) scores or LLRs, by condition name."""


class Report(Step[None]):
    """Writes report.html. If an optional study is enabled, `FullReport` does so after it."""

    version = 2
    runs_after_studies = False

    def list_tasks(self) -> list[Task[None]]:
        enabled_studies = self.conf.recipe.enabled_studies
        table_names = ["eer", "quality", *enabled_studies]
        if is_mos_enabled(self.study):
            table_names.append("mos")
        dependencies = tuple(f"results/{name}" for name in table_names)
        task = Task("results/report", RESULTS_DIRECTORY, None, self.study.to_json(), dependencies)
        return [task] if self.runs_after_studies or not enabled_studies else []

    def run_task(self, task: Task[None], output_directory: Path, progress: Progress) -> None:
        from bwe.recipe.report import plots
        from bwe.util import pages

        study, rows = self.study, self._read_results("eer.tsv")
        paper_rows = [row for row in rows if row["variant"] == "paper"]
        scored_rows = [r for r in paper_rows if "eer" in r and r["extractor"] == study.model_name]
        plotters = {}
        for channel in list_channels(study):
            plot_rows = [r for r in scored_rows if r["channel"] == channel or r["method"] == "org"]
            plotters[channel] = plots.ChannelPlotter(plot_rows, study.is_synthetic)
        first_plotter = plotters[list_channels(study)[0]]
        curves = {
            row.name: read_metrics(self.work_dir, row, "eval")["det"]
            for row in self._list_paper_conditions()
        }
        utt2spk = read_speaker_labels(self.work_dir / "data/eval")
        mos_rows = self._read_results("mos.tsv") if is_mos_enabled(study) else []
        scores, llrs = self._load_scores()
        utt, examples = self._load_examples()
        pages.write_page(
            output_directory / "report.html",
            "recipe/report/report.html",
            headlines=format_headlines(study, "WORK_DIR"),
            model_name=study.model_name,
            trial_remarks=summary.list_trial_remarks(study),
            warning=summary.SYNTHETIC_WARNING if study.is_synthetic else "",
            corpus=study.corpus.name if study.eg == "folder" and study.corpus else study.eg,
            clip_count=len(read_table(self.work_dir / "data/eval/utt2spk")),
            speaker_count=len(set(utt2spk.values())),
            exclusion_summary=exclusions.format_summary(self.work_dir / RESULTS_DIRECTORY),
            scorer=summary.format_scorers(rows),
            eer_bars={channel: plotter.plot_eer_bars() for channel, plotter in plotters.items()},
            eer_table=summary.build_eer_table(paper_rows),
            variants_table=summary.build_variants_table(rows),
            full_eer_table=summary.build_eer_table(rows),
            det_curves={
                channel: plotter.plot_det_curves(curves) for channel, plotter in plotters.items()
            },
            distributions=first_plotter.plot_condition_panels(
                pages.plot_score_distributions, scores
            ),
            tippett_plots=llrs and first_plotter.plot_condition_panels(pages.plot_tippett, llrs),
            tsne_plot=first_plotter.plot_embedding_tsne(*self._sample_embeddings()),
            quality=self._build_quality_section(plotters),
            utt=utt,
            examples={
                label: (
                    plots.plot_spectrogram(audio),
                    pages.format_data_uri("audio/wav", encode_audio(audio)),
                )
                for label, audio in examples.items()
            },
            studies=summary.load_tables(self.work_dir),
            predictor=self.conf.recipe.mos,
            mos_against_eer=mos_rows and first_plotter.plot_mos_against_eer(mos_rows),
            settings=self._collect_settings(),
        )

    def _read_results(self, file_name: str) -> list[results.Row]:
        return results.read_tsv(self.work_dir / RESULTS_DIRECTORY / file_name)

    def _list_paper_conditions(self) -> list[Condition]:
        return [condition for condition in self.conditions if not condition.variants]

    def _get_conditions_by_method(self) -> dict[str, Condition]:
        """Return the Org condition, and each method's last scenario in the first channel."""
        conditions = {
            condition.method: condition
            for condition in self._list_paper_conditions()
            if condition.channel == self.conditions[0].channel
        }
        methods = ("org", *self.study.methods)
        return {method: conditions[method] for method in methods if method in conditions}

    def _select_plotted_conditions(self) -> list[Condition]:
        """Return the conditions of Org, UP and the first extension method."""
        methods = ("org", *self.study.methods[:2])
        return [c for c in self._get_conditions_by_method().values() if c.method in methods]

    def _build_quality_section(self, plotters: dict[str, Any]) -> dict[str, Any]:
        """Return the quality table, and plots for the first channel with wideband references."""
        if not (rows := self._read_results("quality.tsv")):
            return {}
        channel = rows[0]["channel"]
        table_paths = {
            method: self.work_dir / get_quality_directory(view) / "utt2quality"
            for (view_channel, method), view in get_quality_views(self.study).items()
            if view_channel == channel
        }
        values = {
            measure: {
                m: list(results.read_clip_values(path, measure).values())
                for m, path in table_paths.items()
            }
            for measure in QUALITY_METRICS
        }
        channel_rows = [row for row in rows if row["channel"] == channel]
        return {
            "channel": channel,
            "table": summary.build_quality_table(rows),
            "boxes": plotters[channel].plot_quality_boxes(values),
            "against_eer": plotters[channel].plot_quality_against_eer(channel_rows),
        }

    def _collect_settings(self) -> dict[str, list[str]]:
        study_json = self.study.to_json()
        extractor_class = get_wideband_system(self.study).trained_extractor_class
        hidden_confs = {
            name
            for other_class in get_trainable_extractor_classes().values()
            for name in other_class.conf_files
        }
        hidden_confs -= set(extractor_class.conf_files if extractor_class else ())
        # corpora.conf is always hidden, since it may contain private paths.
        hidden_confs |= {"corpora"} if self.study.is_synthetic else {"corpora", "demo"}
        if "train" not in self.study.splits:
            hidden_confs |= {"augment", "backend", "cvae", "enhance", "vad"}
        if not self.study.has_student or self.study.student_model:
            hidden_confs.add("adapt")
        settings = {
            f"{n}.conf": args for n, args in study_json["conf"].items() if n not in hidden_confs
        }
        extender_args = {
            m: args for m, args in study_json["extenders"].items() if args and m in METHODS
        }
        return settings | {f"bwe.conf: {method}": args for method, args in extender_args.items()}

    def _load_scores(self) -> tuple[ScoresByCondition, ScoresByCondition]:
        """Return the eval scores, and the eval LLRs of conditions that dev trials can calibrate."""
        subsets, scores, llrs = partition_trial_sets(self.study), {}, {}
        for condition in self._select_plotted_conditions():
            scores_directory = self.work_dir / get_scores_directory(condition)
            eval_trials = subsets["eval"][condition.narrowband_sides].trials
            eval_scores = read_scores(scores_directory / "eval.scores", eval_trials)
            is_target = eval_trials.is_target
            scores[condition.name] = eval_scores[is_target], eval_scores[~is_target]
            if dev_set := subsets.get("dev", {}).get(condition.narrowband_sides):
                dev_scores = read_scores(scores_directory / "dev.scores", dev_set.trials)
                eval_llrs = Calibration.fit(dev_scores, dev_set.trials.is_target)(eval_scores)
                llrs[condition.name] = eval_llrs[is_target], eval_llrs[~is_target]
        return scores, llrs

    def _sample_embeddings(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Sample clips of the speakers with the most clips, for the t-SNE plot.

        Return their embeddings after any LDA, shaped (clips, dim), by method, and their speakers.
        """
        system = get_wideband_system(self.study)
        utt2spk = read_speaker_labels(self.work_dir / "data/eval")
        spk2utt, projections = dict[str, list[str]](), {}
        for utt in read_table(self.work_dir / "data/eval/utt2spk"):
            spk2utt.setdefault(utt2spk[utt], []).append(utt)
        largest_groups = sorted(spk2utt.values(), key=len, reverse=True)[:_TSNE_SPEAKER_COUNT]
        utts = [
            utt
            for group in largest_groups
            for utt in subsample_evenly(group, _TSNE_CLIPS_PER_SPEAKER)
        ]
        method_by_view: dict[View, str] = {
            condition.test: condition.method for condition in self._select_plotted_conditions()
        }
        for view, method in method_by_view.items():
            directory = get_embeddings_directory(system, get_data_name("eval", view))
            scp = read_table(self.work_dir / directory / "xvector.scp")
            embeddings = np.array([read_array(scp[utt]) for utt in utts])
            scorer = load_scorer(self.work_dir / system.directory, embeddings.shape[1])
            projections[method] = apply_lda(embeddings - scorer.mean, scorer.lda)
        return projections, np.array([utt2spk[utt] for utt in utts])

    def _load_examples(self) -> tuple[str, dict[str, Audio]]:
        """Return one utterance id, and its first seconds under each method (no Org for a call)."""
        conditions = self._get_conditions_by_method()
        narrowband_utts = calls.read_narrowband_clips(self.study, "eval")
        utts = set(read_table(self.work_dir / "data/eval/utt2spk")) - narrowband_utts
        if self.conditions[0].channel == REAL:
            conditions = {m: condition for m, condition in conditions.items() if m != "org"}
            utts = narrowband_utts
        utt, examples = min(utts), {}
        for method, condition in conditions.items() if self.conf.recipe.report_audio else ():
            data = DataDir.read(self.work_dir / "data" / get_data_name("eval", condition.test))
            samples, sample_rate = build_utterance_pipe(data, utt).load_audio()
            examples[method] = Audio(samples[: _EXAMPLE_SECONDS * sample_rate], sample_rate)
        return utt, examples


class FullReport(Report):
    runs_after_studies = True
