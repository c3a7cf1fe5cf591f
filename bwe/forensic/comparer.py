"""A system with its sets, ready to compare recordings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bwe.audio import list_audio_paths
from bwe.augment import CHANNELS
from bwe.backend.scorer import Scorer
from bwe.data.rttm import read_rttm
from bwe.diarisation.parties import Diariser
from bwe.embed.extractor import Extractor
from bwe.embed.formats.trained import TrainedExtractor
from bwe.errors import BweError
from bwe.extend import DEFAULT_METHOD, METHODS, get_extender_class
from bwe.forensic.analyser import Analyser, FileOptions
from bwe.forensic.backends import BackendCache
from bwe.forensic.cache import restrict_cache_permissions
from bwe.forensic.consistency import describe_disagreement
from bwe.forensic.embedder import Embedder
from bwe.forensic.pairing import Pairing
from bwe.forensic.rating import Rater
from bwe.forensic.recording import LoadedFile, Recording, load_file
from bwe.forensic.result import Result
from bwe.forensic.sets import ClipSet
from bwe.forensic.shared_audio import DUPLICATE_FRACTION, NO_SPANS, find_shared_audio
from bwe.forensic.sources import list_set_sources
from bwe.forensic.speakers import SpeakerFinder
from bwe.forensic.speech import MIN_SCORE_SECONDS, NO_SPEECH
from bwe.forensic.stored import StoredSet, load_stored_sets
from bwe.jobs.threads import limit_library_threads
from bwe.models.load import SystemLike, load_extractor, load_scorer
from bwe.util.options import require_choice
from bwe.util.progress import Progress, ignore_progress, track_progress

SET_NAMES = "calibration", "validation", "adaptation", "reference"


@dataclass
class Comparer:
    system: Path | None
    """None for an extractor that was given in Python."""
    analyser: Analyser
    rater: Rater
    options: tuple[FileOptions, FileOptions]
    """The `--channel` of the questioned recording, and that of the references."""
    rttm: Path | None = None

    @property
    def embedder(self) -> Embedder:
        return self.analyser.embedder

    @property
    def sets(self) -> dict[str, ClipSet]:
        """The available sets, keyed by `SET_NAMES`."""
        return self.analyser.sets

    @classmethod
    def load(
        cls,
        system: SystemLike,
        progress: Progress = ignore_progress,
        *,
        adapt_plda: bool = False,
        audio_channel: int = 0,
        method: str | None = None,
        channel: str = "",
        rttm: Path | str | None = None,
        **directories: Path | None,
    ) -> Comparer:
        """Directories passed as one of `SET_NAMES` replace the recipe's sets.

        The other keyword arguments are as the command's options.
        """
        options, rttm_path = _parse_channel_option(channel), Path(rttm) if rttm else None
        turns, extractor = read_rttm(rttm_path) if rttm_path else {}, load_extractor(system)
        path = Path(system) if isinstance(system, str | Path) else None
        stored = load_stored_sets(extractor.path) if path else []
        embedder = _build_embedder(extractor, stored, method)
        restrict_cache_permissions()
        sets = {
            s.name: s.build_clip_set(embedder, progress)
            for s in stored
            if not directories.get(s.name)
        }
        for name, directory in directories.items():
            require_choice("the name of a set", name, SET_NAMES)
            if directory:
                sources = list_set_sources(name, Path(directory), audio_channel)
                sets[name] = ClipSet(name, str(directory), embedder, sources, progress)
        _require_disjoint_speakers(sets)
        scorer = load_scorer(path, extractor.dim) if path else Scorer.create_cosine(extractor.dim)
        domain_set = sets["adaptation"] if directories.get("adaptation") else None
        speaker_finder = SpeakerFinder(Diariser(extractor, scorer), turns)
        backends = BackendCache(replace(scorer, adapts_plda=adapt_plda), sets, domain_set)
        is_synthetic = extractor.is_synthetic or any(s.metadata["synthetic"] for s in stored)
        analyser = Analyser(embedder, speaker_finder, sets, domain_set)
        return cls(path, analyser, Rater(backends, is_synthetic), options, rttm_path)

    def compare(
        self,
        questioned: str,
        references: Sequence[str],
        progress: Progress = ignore_progress,
        channels: tuple[int, int] = (0, 0),
        *,
        speakers: Mapping[str, str] | None = None,
    ) -> tuple[Recording, list[Result]]:
        """Return the results from the strongest support down. Those with no ratio come last.

        A reference is a file, or a directory of one speaker's recordings. `channels` selects the
        audio channel of a stereo `questioned` file, and that of stereo references. `speakers` maps
        a file with several speakers to the label of the one to compare.
        """
        if Path(questioned).is_dir():
            raise BweError(f"{questioned}: is a directory; pass the questioned recording first")
        groups = [_list_reference_files(reference) for reference in references]
        files = list(dict.fromkeys(file for group in groups for file in group))
        labels = self._resolve_speakers(speakers or {}, [questioned, *files])
        with limit_library_threads():
            loaded = load_file(questioned, channels[0])
            if loaded.speech.duration_seconds < MIN_SCORE_SECONDS:
                raise BweError(f"{questioned}: {NO_SPEECH}")
            others, shared_spans = list[Recording](), [NO_SPANS]
            for file in track_progress(files, progress):
                option = f"--reference-speaker {file}=LABEL"
                options = replace(self.options[1], speaker=labels[file], speaker_option=option)
                other, spans = self._analyse_reference(
                    load_file(file, channels[1]), options, loaded
                )
                others.append(other)
                shared_spans.append(spans)
            if not any(other.speech or other.needs_speaker for other in others):
                raise BweError(f"{others[0].file}: {others[0].problem}")
            options = replace(self.options[0], speaker=labels[questioned])
            first = self.analyser.analyse(loaded, options, np.vstack(shared_spans))
            by_file = dict(zip(files, self.rater.rate(first, others), strict=True))
            results = [
                self._combine_results(name, [by_file[file] for file in group])
                for name, group in zip(references, groups, strict=True)
            ]
        return first, sorted(results, key=lambda result: result.sort_key, reverse=True)

    def get_pairing(self, result: Result) -> Pairing | None:
        """Return the calibration that was applied to a result's score, if any."""
        if result.unbounded_llr is None or not result.variants:
            return None
        pairing = self.rater.backends.get_pairing(result.variants)
        return pairing if isinstance(pairing, Pairing) else None

    def _analyse_reference(
        self, loaded: LoadedFile, options: FileOptions, questioned: LoadedFile
    ) -> tuple[Recording, np.ndarray]:
        """Return the reference, and the seconds of `questioned` that it shares.

        A copy shares none, since excluding those would leave nothing for the other references.
        """
        shared, in_questioned = find_shared_audio(loaded.hashes, questioned.hashes)
        if max(shared.fraction, in_questioned.fraction) < DUPLICATE_FRACTION:
            return self.analyser.analyse(loaded, options, shared.spans), in_questioned.spans
        recording = self.analyser.analyse(loaded, options, NO_SPANS)
        return replace(recording, duplicate_of=questioned.recording.file), NO_SPANS

    def _resolve_speakers(self, speakers: Mapping[str, str], files: list[str]) -> dict[str, str]:
        """Return a label, or "", for each of `files`, however the keys of `speakers` spell them."""
        if self.rttm and not any(map(self.analyser.speaker_finder.find_rttm_id, files)):
            raise BweError(
                f"{self.rttm}: names no file of the case; use the file's name without its suffix, "
                f"such as {Path(files[0]).stem}, as the recording id"
            )
        paths = {file: Path(file).resolve() for file in files}
        labels = {Path(file).resolve(): label for file, label in speakers.items()}
        if unknown := labels.keys() - paths.values():
            raise BweError(f"{min(unknown)}: has a selected speaker, but is not a file of the case")
        return {file: labels.get(path, "") for file, path in paths.items()}

    def _combine_results(self, reference: str, parts: list[Result]) -> Result:
        if not Path(reference).is_dir():
            return parts[0]
        recordings = [part.reference for part in parts if part.llr is not None]
        if reason := describe_disagreement(self.rater, recordings):
            parts = [
                replace(part, llr=None, bounded=False, reason="its directory has several speakers")
                for part in parts
            ]
        result = Result.from_directory(reference, parts)
        return replace(result, reason=reason or result.reason)


def _build_embedder(extractor: Extractor, stored: list[StoredSet], method: str | None) -> Embedder:
    if stored and method in (None, stored[0].metadata["method"]):
        return Embedder(extractor, stored[0].extender, stored[0].metadata["method"])
    method = method or (DEFAULT_METHOD if isinstance(extractor, TrainedExtractor) else "up")
    require_choice("--method", method, ["none", *METHODS])
    method = "up" if method == "none" else method
    return Embedder(extractor, get_extender_class(method)(), method)


def _list_reference_files(reference: str) -> list[str]:
    if not Path(reference).is_dir():
        return [reference]
    if not (files := list_audio_paths(Path(reference))):
        raise BweError(f"{reference}: contains no audio; put one speaker's recordings in it")
    return list(map(str, files))


def _parse_channel_option(text: str) -> tuple[FileOptions, FileOptions]:
    """Parse `--channel`: one name for every narrowband file, or one for each side."""
    first, comma, second = text.partition(",")
    names = (first, second) if comma else (first, first)
    for name in filter(None, names):
        require_choice("--channel", name, ["wide", *CHANNELS])
    return FileOptions(names[0], bool(comma)), FileOptions(names[1], bool(comma))


def _require_disjoint_speakers(sets: dict[str, ClipSet]) -> None:
    if not (validation := sets.get("validation")):
        return
    if "calibration" not in sets:
        raise BweError(f"{validation.origin}: has no calibration to validate; pass --calibration")
    if shared := sorted(validation.speakers & sets["calibration"].speakers):
        raise BweError(
            f"{validation.origin}: shares the speaker {shared[0]} with the calibration set; "
            "validate on other speakers, or rename a directory if only the names are equal"
        )
