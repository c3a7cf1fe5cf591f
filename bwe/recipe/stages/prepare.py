"""Stage 0: from a corpus to data/train, data/dev, data/eval, their trials and data/sounds."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from urllib.parse import quote

from bwe.audio import Audio, write_audio
from bwe.augment.noise_corpus import DISTORTION_DIRECTORIES
from bwe.augment.synthetic import GENERATORS
from bwe.data import write_table
from bwe.errors import BweError, add_error_context
from bwe.extend.pretrained import is_training_speaker
from bwe.pipe.data_dirs import apply_audio_channel, is_narrowband_data_dir
from bwe.pipe.entry import Pipe
from bwe.pipe.reading import parse_archive_location
from bwe.recipe.corpora import demo, exclusions, trial_lists
from bwe.recipe.corpora.corpus import Corpus, Split
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.study import DEMO_CORPUS, DIARISED_LISTS_FILE, SPLITS_FILE
from bwe.recipe.stages.listing import CorpusListing, get_corpus_listing
from bwe.recipe.studies.distortions import split_train_test
from bwe.util.files import compute_digest, write_lines
from bwe.util.options import to_fingerprint_args
from bwe.util.progress import Progress, track_progress
from bwe.util.sampling import subsample_evenly

BAD_CLIPS_LOG = "exp/log/bad_clips"
NOISES_TASK = "sounds/all"
_MAX_REPORTED_CLIPS = 100
_NOISE_DIRECTORY = "data/sounds"
_GENERATED_NOISE_COUNT = 30
_TEST_BABBLE_CLIP_COUNT = 200
type TaskWriter = Callable[[Path], None]
"""Writes a task's files into a directory."""


class GenerateDemoCorpus(Step[None]):
    """Writes the demo's corpus."""

    def list_tasks(self) -> list[Task[None]]:
        task = Task("voices", DEMO_CORPUS, None, to_fingerprint_args(self.conf.demo))
        return [task] if self.study.is_synthetic else []

    def get_job_count(self, tasks: list[Task[None]], nj: int) -> int:
        return nj

    def run_job(
        self, tasks: list[Task[None]], job_index: int, job_count: int, progress: Progress
    ) -> None:
        conf, output_directory = self.conf.demo, self.get_temp_directory(tasks[0])
        speaker_counts = {
            "eval": conf.eval_speakers,
            "dev": conf.dev_speakers,
            "train": conf.train_speakers,
        }
        speaker_splits = [
            split for split, speaker_count in speaker_counts.items() for _ in range(speaker_count)
        ]
        clips = list(product(range(len(speaker_splits)), range(conf.sessions), range(conf.clips)))
        for speaker, session, clip in track_progress(clips[job_index - 1 :: job_count], progress):
            name = f"synth{speaker:04}/{session}/{clip}.wav"
            path = output_directory / speaker_splits[speaker] / name
            write_audio(path, demo.synthesise_clip(speaker, session, clip, conf.seconds))


class Prepare(Step[TaskWriter]):
    """Lists the corpus, and downloads any missing parts that are freely available."""

    validates_input = True

    @cached_property
    def _listing(self) -> CorpusListing:
        return get_corpus_listing(self.study)

    @cached_property
    def _corpus_and_exclusions(self) -> tuple[Corpus, list[exclusions.ExcludedClip]]:
        failures = self._listing.get_failures()
        if failures and not self.conf.recipe.skip_bad_clips:
            reasons = self._listing.format_failures()
            if reasons[_MAX_REPORTED_CLIPS:]:
                reasons[_MAX_REPORTED_CLIPS:] = [
                    f"and more; {self.work_dir / BAD_CLIPS_LOG} lists them all"
                ]
            raise BweError(
                f"{self.study.corpus}: {len(failures)} clip(s) cannot be used; fix or remove them, "
                "or skip them with --skip-bad-clips true\n  " + "\n  ".join(reasons)
            )
        with add_error_context(self.study.corpus):
            return exclusions.filter_corpus(
                self._listing.corpus, failures, self._listing.requirements
            )

    @property
    def corpus(self) -> Corpus:
        return self._corpus_and_exclusions[0]

    @cached_property
    def _tasks(self) -> list[Task[TaskWriter]]:
        corpus, excluded_clips = self._corpus_and_exclusions
        tasks = [
            Task[TaskWriter]("splits", "data", self._write_splits, sorted(corpus.splits)),
            Task[TaskWriter](
                exclusions.TASK_NAME,
                "data",
                self._write_excluded_clips,
                compute_digest(excluded_clips),
            ),
        ]
        tasks += [self.build_data_task(name, split) for name, split in corpus.splits.items()]
        tasks += [self._build_trials_task(name) for name in corpus.splits if name != "train"]
        return [*tasks, self.build_noises_task(corpus)] if "train" in corpus.splits else tasks

    def list_tasks(self) -> list[Task[TaskWriter]]:
        return self._tasks

    def _digest_split(self, split: Split) -> str:
        checksums = self._listing.entry_checksums
        return compute_digest(
            [(u, split.utt2spk[u], checksums[c.source]) for u, c in split.clips.items()]
        )

    def build_data_task(self, split_name: str, split: Split) -> Task[TaskWriter]:
        split_digest, audio_channel = self._digest_split(split), self.conf.recipe.audio_channel
        return Task(
            f"data/{split_name}",
            f"data/{split_name}",
            partial(self._write_data, split_name),
            [split_digest, audio_channel] if audio_channel else split_digest,
            sources_digest=compute_digest([clip.source for clip in split.clips.values()]),
        )

    def _build_trials_task(self, split_name: str) -> Task[TaskWriter]:
        split = self.corpus.splits[split_name]
        clips = [
            [(utt, clip.name, clip.speaker, clip.session) for utt, clip in clip_group.items()]
            for clip_group in (split.clips, split.excluded_clips)
        ]
        trial_list_contents = [
            (label, trials.ids, trials.sides.tolist(), trials.is_target.tolist())
            for label, trials in split.trial_lists.items()
        ]
        diarised_labels = list(filter(split.is_diarised, split.trial_lists))
        settings = compute_digest(
            [clips, trial_list_contents, split.models, split.speaker_labels, *diarised_labels]
        )
        return Task(
            f"trials/{split_name}",
            f"data/{split_name}",
            partial(self._write_trials, split_name),
            settings,
        )

    def build_noises_task(self, corpus: Corpus) -> Task[TaskWriter]:
        checksums = self._listing.entry_checksums
        noises, noise_types = corpus.effective_noises, self.conf.augment.kinds
        # The noise study takes its test babble from dev.
        dev = corpus.splits["dev"] if self.conf.recipe.noise_study else None
        noise_digest = compute_digest(
            {noise_type: [checksums[file] for file in noises[noise_type]] for noise_type in noises}
        )
        return Task(
            NOISES_TASK,
            _NOISE_DIRECTORY,
            self._write_noises,
            [noise_digest, self._digest_split(dev), noise_types] if dev else noise_digest,
            sources_digest=compute_digest(
                [noises, dev and [clip.source for clip in dev.clips.values()]]
            ),
        )

    def run_task(self, task: Task[TaskWriter], output_directory: Path, progress: Progress) -> None:
        task.payload(output_directory)

    def _write_splits(self, output_directory: Path) -> None:
        write_lines(output_directory / Path(SPLITS_FILE).name, splits := sorted(self.corpus.splits))
        has_all_backends = all(paths.backend for paths in self.study.pretrained.values())
        if "train" not in splits and not has_all_backends:
            self.add_note("with no back end and no train split, trials are scored by plain cosine")
        if "dev" not in splits:
            self.add_note(
                "there is no dev split, so no row is re-centred and no method is selected"
            )

    def _write_excluded_clips(self, output_directory: Path) -> None:
        _, excluded_clips = self._corpus_and_exclusions
        exclusions.write_excluded_clips(output_directory, excluded_clips)
        for reason, clip_count in Counter(row.why for row in excluded_clips).items():
            self.add_note(
                f"{clip_count} clip(s) are excluded as {reason}; "
                f"data/{exclusions.CLIPS_FILE} lists them"
            )

    def _write_data(self, split_name: str, output_directory: Path) -> None:
        split, study = self.corpus.splits[split_name], self.study
        data = apply_audio_channel(split.to_data_dir(), self.conf.recipe.audio_channel)
        allows_narrowband = study.pretrained if split_name == "train" else study.eg == "folder"
        if not allows_narrowband and is_narrowband_data_dir(data):
            raise BweError(
                f"{study.corpus}: most clips of {split_name} have no content above 4 kHz; "
                "provide wideband originals, or evaluate real calls from your own corpus "
                "directory with --extractor MODEL"
            )
        data.write(output_directory)
        if split.is_held_out:
            self.add_note(
                f"{split_name} uses {len(data.spk2utt)} held-out speakers; "
                f"data/{split_name}/spk2utt lists them"
            )
        if split.note:
            self.add_note(split.note)

    def _write_trials(self, split_name: str, output_directory: Path) -> None:
        split = self.corpus.splits[split_name]
        overlapping_speakers = {
            clip.speaker for clip in split.clips.values() if is_training_speaker(clip.name)
        }
        overlap_message = (
            f"{len(overlapping_speakers)} speaker(s) of {split_name} "
            "were used to train the shipped extenders"
        )
        trials_by_label = split.trial_lists
        if not trials_by_label:
            all_clips = split.clips | split.excluded_clips
            usable_clips = {
                utt: clip
                for utt, clip in all_clips.items()
                if clip.speaker not in overlapping_speakers
            }
            if overlapping_speakers and len({clip.speaker for clip in usable_clips.values()}) < 2:
                raise BweError(
                    f"{self.study.corpus}: {overlap_message}; "
                    "add other speakers, or your own trials"
                )
            trials, is_cross_session = trial_lists.generate_trials(usable_clips)
            trials_by_label = {"": trials}
            if not is_cross_session:
                self.add_note(
                    f"no speaker of {split_name} has two sessions, so its EERs will be too low"
                )
        if overlapping_speakers:
            consequence = (
                "so its trials are biased in their favour"
                if split.trial_lists
                else "and are excluded from the trials"
            )
            self.add_note(
                f"{overlap_message}, {consequence}: {' '.join(sorted(overlapping_speakers))}"
            )
        trials_by_label = exclusions.filter_trials(
            split, trials_by_label, output_directory, Path(self.study.corpus or "", split_name)
        )
        main_label, *other_labels = trials_by_label
        labels_by_file = {"trials": main_label} | {
            f"trials.{label}": label for label in other_labels if split_name == "eval"
        }
        for file_name, label in labels_by_file.items():
            trials_by_label[label].write(output_directory / file_name)
        diarised_files = [
            name for name, label in labels_by_file.items() if split.is_diarised(label)
        ]
        if diarised_files:
            write_lines(output_directory / DIARISED_LISTS_FILE, diarised_files)
        if main_label and split_name == "eval":
            other_tables = "".join(f"; eer.{label}.tsv reports {label}" for label in other_labels)
            self.add_note(f"eer.tsv and the report use the trial list {main_label}{other_tables}")
        write_table(
            output_directory / "model2utt", {m: " ".join(utts) for m, utts in split.models.items()}
        )
        write_table(
            output_directory / "utt2session", {u: quote(c.session) for u, c in split.clips.items()}
        )
        if split.speaker_labels:
            write_table(output_directory / "utt2person", split.speaker_labels)

    def _write_noises(self, output_directory: Path) -> None:
        audio_channel = self.conf.recipe.audio_channel or 1  # As for noise files.

        def convert_to_files(name: str, sources: Sequence[str | Callable[[], Audio]]) -> list[str]:
            """Return a path per source, writing generated, piped and archived noises to files."""
            paths = []
            for index, source in enumerate(sources):
                if callable(source):
                    audio = source()
                elif source.endswith("|") or parse_archive_location(source):
                    audio = Pipe.parse(source).set_default_audio_channel(audio_channel).load_audio()
                else:
                    paths.append(source)
                    continue
                write_audio(output_directory / f"{name}{index}.wav", audio)
                paths.append(f"{self.work_dir / _NOISE_DIRECTORY}/{name}{index}.wav")
            return paths

        for noise_type, sources in self.corpus.effective_noises.items():
            directory_name = DISTORTION_DIRECTORIES[noise_type]
            generators = [
                partial(GENERATORS[noise_type], i)
                for i in range(_GENERATED_NOISE_COUNT)
                if noise_type in GENERATORS
            ]
            if generators and not sources and not self.study.is_synthetic:
                self.add_note(f"the corpus has no {directory_name}/; using generated noises")
            paths_by_table = {noise_type: convert_to_files(noise_type, sources or generators)}
            if self.conf.recipe.noise_study and noise_type == "babble":  # From unseen speakers.
                dev_sources = [clip.source for clip in self.corpus.splits["dev"].clips.values()]
                paths_by_table["test_babble"] = convert_to_files(
                    "test_babble", subsample_evenly(dev_sources, _TEST_BABBLE_CLIP_COUNT)
                )
            elif self.conf.recipe.noise_study:
                train_paths, test_paths = split_train_test(paths_by_table[noise_type])
                paths_by_table = {noise_type: train_paths, f"test_{noise_type}": test_paths}
                if noise_type in self.conf.augment.kinds and not test_paths:
                    raise BweError(
                        f"the noise study needs at least two files in {directory_name}/; "
                        f"add them, or remove {noise_type} from --kinds in augment.conf"
                    )
            for name, paths in paths_by_table.items():
                write_table(
                    output_directory / f"{name}.scp",
                    {f"{noise_type}{i:06}": path for i, path in enumerate(paths)},
                )
