"""Three summary sentences: the channel's degradation, the best method and its command line."""

import shlex
from statistics import mean

from bwe.extend import METHODS, STUDENT
from bwe.recipe.engine.task_cache import RESULTS_DIRECTORY
from bwe.recipe.plan.conditions import ADAPTED, REAL, Condition, build_conditions
from bwe.recipe.plan.study import Study
from bwe.recipe.plan.trial_sets import TrialSet, read_speaker_labels
from bwe.recipe.report.results import Row, read_tsv
from bwe.util.options import to_args

_MIN_DEV_SPEAKER_COUNT = 6
_SCENARIO_PHRASES = {"test": "with a narrowband test side", "both": "with both sides narrowband"}
type MethodConditions = dict[str, Condition]
"""The conditions of one method and variant (none, re-centred or adapted), by scenario."""


def format_headlines(study: Study, work_dir_label: str) -> dict[str, list[str]]:
    """Return the sentences of each model, by its name."""
    headlines = {study.model_name: Headline(study, work_dir_label)}
    for name, work_dir in study.other_work_dirs.items():
        label = f"{work_dir_label}/{work_dir.relative_to(study.work_dir)}"
        headlines[name] = Headline(Study.load(work_dir), label)
    return {name: headline.format_sentences() for name, headline in headlines.items()}


class Headline:
    """Summarises the first channel. `work_dir_label` is the work dir as printed in commands."""

    def __init__(self, study: Study, work_dir_label: str) -> None:
        self._study, self._work_dir_label = study, work_dir_label
        self._eval_results = self._read_results("eer.tsv")
        self._dev_results = self._read_results("eer_dev.tsv")
        conditions = build_conditions(study)
        self._channel = conditions[0].channel
        org_results = (self._eval_results[c.name] for c in conditions if c.method == "org")
        self._org_result = next(org_results, None)
        self._candidates: dict[tuple[str, ...], MethodConditions] = {}
        for condition in conditions:
            if (
                condition.variants in ((), ("recentre",), (ADAPTED,))
                and condition.channel == self._channel
                and condition.scenario in _SCENARIO_PHRASES
            ):
                key = condition.method, *condition.variants
                self._candidates.setdefault(key, {})[condition.scenario] = condition
        self._baseline = self._candidates["up",]

    def _read_results(self, file_name: str) -> dict[str, Row]:
        path = self._study.work_dir / RESULTS_DIRECTORY / file_name
        rows = read_tsv(path) if path.exists() else []
        return {row["condition"]: row for row in rows if row["extractor"] == self._study.model_name}

    def format_sentences(self) -> list[str]:
        best = self._select_best_method()
        return [
            self._format_degradation(),
            f"{self._format_improvement(best)}{self._format_caveat()}.",
            self._format_command(best or self._baseline),
        ]

    def _format_eers(self, method_conditions: MethodConditions) -> str:
        return " and ".join(
            f"{self._eval_results[method_conditions[scenario].name]['eer']:.2f}% {phrase}"
            for scenario, phrase in _SCENARIO_PHRASES.items()
            if scenario in method_conditions
        )

    def _format_degradation(self) -> str:
        channel_phrase = {REAL: "On your real calls", "plain": "At 8 kHz"}.get(self._channel)
        prefix = channel_phrase or f"Through {self._channel}"
        eers = self._format_eers(self._baseline)
        if not self._org_result:
            caveat = "with no wideband trials, the degradation is unknown"
            return f"{prefix} the EER is {eers}; {caveat}."
        rows = [self._eval_results[condition.name] for condition in self._baseline.values()]
        max_false_accept = max(row["false_accept"] for row in rows)
        max_miss = max(row["miss"] for row in rows)
        return (
            f"{prefix} the EER goes from {self._org_result['eer']:.2f}% on wideband audio to "
            f"{eers}; a threshold set for 1% false accepts there gives up to "
            f"{max_false_accept:.1f}% false accepts, and up to {max_miss:.1f}% misses "
            f"instead of {self._org_result['miss']:.1f}%."
        )

    def _select_best_method(self) -> MethodConditions | None:
        """Return the candidate with the lowest mean dev EER; on a tie, the simplest."""
        scenarios = [name for name, c in self._baseline.items() if c.name in self._dev_results]
        if not scenarios:
            return None

        def compute_dev_eer(candidate: MethodConditions) -> float:
            return mean(self._dev_results[candidate[name].name]["eer"] for name in scenarios)

        candidates = [c for c in self._candidates.values() if self._baseline.keys() <= c.keys()]
        return min(candidates, key=compute_dev_eer)

    def _format_improvement(self, best: MethodConditions | None) -> str:
        if not best:
            return "No method is selected, since there is no dev split with such trials"
        if best is self._baseline:
            return "On dev, no evaluated method has a lower EER than plain upsampling"
        condition = next(iter(best.values()))
        method = condition.method
        phrases = [{"up": "", STUDENT: "the student"}.get(method, f"extension by {method}")]
        phrases += ["adapted scoring"] if ADAPTED in condition.variants else []
        phrases += ["re-centring"] if condition.test.is_recentred else []
        description, eers = " with ".join(filter(None, phrases)), self._format_eers(best)
        return f"On dev, {description} has the lowest EER; on eval it gives {eers}"

    def _format_caveat(self) -> str:
        if not self._dev_results or self._study.is_synthetic:
            return ""
        speaker_count = len(set(read_speaker_labels(self._study.work_dir / "data/dev").values()))
        caveat = f"dev has {speaker_count} speakers, too few for method selection or re-centring"
        return f"; but {caveat}" if speaker_count < _MIN_DEV_SPEAKER_COUNT else ""

    def _format_command(self, method_conditions: MethodConditions) -> str:
        condition = method_conditions.get("test") or method_conditions["both"]
        work_dir, student = self._work_dir_label, condition.student
        student_system = f"{work_dir}/{student.directory}" if student else work_dir
        embedding_system = student_system if condition.method == STUDENT else work_dir
        scoring_system = student_system if ADAPTED in condition.variants else work_dir
        audio_path, commands = "CALLS", []
        if condition.method not in ("up", STUDENT):
            audio_path = "extended"
            commands.append([*self._build_extend_command(condition.method), "CALLS", audio_path])
        if TrialSet(self._study.work_dir, "eval").is_diarised:
            commands += [
                ["bwe", "enrol", "--system", embedding_system, "speakers.db", "ENROLMENTS"],
                ["bwe", "calibrate", "speakers.db", audio_path],
                ["bwe", "identify", "speakers.db", audio_path],
            ]
            return f"To identify speakers in calls: {' && '.join(map(shlex.join, commands))}"
        commands.append(["bwe", "embed", "--system", embedding_system, audio_path, "vectors"])
        score_command = ["bwe", "score", "--system", scoring_system]
        if condition.scenario == "test":
            score_command += ["--enrol", "ENROLMENTS"]
        if condition.test.is_recentred:
            enrol_centre, test_centre = (
                f"{work_dir}/{side.get_embeddings_directory('dev')}"
                for side in condition.both_sides
            )
            if condition.channel == REAL:  # Dev's embeddings mix calls with wideband clips.
                enrol_centre, test_centre = "ENROLMENTS", "vectors"
            score_command += ["--centre", test_centre]
            if condition.scenario == "test":
                score_command += ["--enrol-centre", enrol_centre]
        commands.append([*score_command, "TRIALS", "vectors", "scores"])
        return f"To score calls that way: {' && '.join(map(shlex.join, commands))}"

    def _build_extend_command(self, method: str) -> list[str]:
        extender = self._study.extenders[method]
        if method not in METHODS:
            return ["bwe", "extend", "--config", "YOUR_BWE_CONF", "--method", method]
        default_args = to_args(type(extender)())
        custom_args = [arg for arg in to_args(extender) if arg not in default_args]
        return ["bwe", "extend", "--method", method, *custom_args]
