"""Builds a validated `Study` from the options of run.sh."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bwe.audio import NARROWBAND_RATE
from bwe.augment import Narrow
from bwe.embed.formats import hub
from bwe.embed.formats.kaldi_model import XVectorExtractor
from bwe.embed.kinds import DEFAULT_EXTRACTOR_TYPE, get_trainable_extractor_classes
from bwe.errors import BweError
from bwe.extend import External
from bwe.kaldi import Kaldi
from bwe.metrics import mos
from bwe.models.load import load_scorer
from bwe.models.locate import find_backend_directory, find_model_file, locate_system
from bwe.models.work_dir import read_stored_settings, resolve_extractor_directory
from bwe.recipe.corpora import EGS, PUBLIC_CORPORA, data_dirs
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.recipe.migration import read_start_directory
from bwe.recipe.plan.conditions import get_wideband_system
from bwe.recipe.plan.scripts import RECIPE_ROOT, has_user_settings
from bwe.recipe.plan.study import Study, format_name_with_hash
from bwe.recipe.plan.systems import PRETRAINED, PretrainedPaths
from bwe.util.options import Option, format_suggestion, require_choice


def list_conf_dirs(root_directory: Path, eg: str, conf_dirs: Sequence[Path]) -> list[Path]:
    """Return the directories to read conf files from, in increasing order of precedence."""
    base_directories = (
        [RECIPE_ROOT, root_directory]
        if has_user_settings(root_directory) and not root_directory.samefile(RECIPE_ROOT)
        else [RECIPE_ROOT]
    )
    preset_directories = [base / "conf/full" for base in base_directories if eg in PUBLIC_CORPORA]
    preset_directories += [base / "egs" / eg / "conf" for base in base_directories]
    return [
        *(base / "conf" for base in base_directories),
        *filter(Path.is_dir, preset_directories),
        *conf_dirs,
    ]


def plan_studies(root_directory: Path, *, extractors: Sequence[str], **options: Any) -> list[Study]:
    """Return one study per extractor. The work dirs of the others are nested in the first one's.

    An extractor that the work dir already contains comes first, so that its outputs are reused.
    """
    stored_extractors = _read_stored_extractors(options["work_dir"])
    extractors = [_resolve_extractor(extractor) for extractor in extractors or stored_extractors]
    if repeats := [extractor for extractor in extractors if extractors.count(extractor) > 1]:
        raise BweError(f"--extractor {repeats[0]} is passed twice; remove one")
    if options["work_dir"] and read_stored_settings(options["work_dir"]):
        extractors.sort(key=lambda extractor: extractor != stored_extractors[0])
    models = dict(zip(_build_model_names(extractors), extractors, strict=True))
    first = replace(plan_study(root_directory, extractor=extractors[0], **options), models=models)
    if first.has_student and first.student_model and extractors[1:]:
        raise BweError("--student-model in bwe.conf belongs to one --extractor; pass only that one")
    studies = [first]
    for name, work_dir in first.other_work_dirs.items():
        options |= {"eg": first.eg, "corpus": first.corpus, "work_dir": work_dir}
        study = plan_study(root_directory, extractor=models[name], **options)
        _check_work_dir(first.work_dir, first.eg, first.corpus, study.pretrained)
        studies.append(replace(study, start=first.start, models={name: models[name]}))
    return studies


def _read_stored_extractors(work_dir: Path | None) -> list[str]:
    """Return the --extractor values of the last run in `work_dir`, or else the default."""
    settings = read_stored_settings(work_dir) if work_dir else {}
    if settings.get("models"):
        return list(settings["models"].values())
    if settings.get("brought"):
        return [settings["brought"]["wide"]["given"]]
    return [settings.get("extractor", DEFAULT_EXTRACTOR_TYPE)]


def _resolve_extractor(extractor: str) -> str:
    """Return the value of --extractor, with a local path made absolute."""
    if extractor in get_trainable_extractor_classes() or hub.is_on_hub(extractor):
        return extractor
    return str(_locate_pretrained_models(extractor)["wide"].given)


def _build_model_names(extractors: Sequence[str]) -> list[str]:
    """Name each local model by the fewest last path components that no other model shares."""
    all_parts = [(e,) if hub.is_on_hub(e) else Path(e).parts for e in extractors]
    names = []
    for parts in all_parts:
        count = 1
        while sum(other[-count:] == parts[-count:] for other in all_parts) > 1:
            count += 1
        name = re.sub(r"[\t\n\r\ud800-\udfff]", " ", str(Path(*parts[-count:])))
        # A spreadsheet reads a cell of eer.tsv with such a prefix as a formula or as quoted text.
        names.append(f"./{name}" if name.startswith(tuple('=+-@" ')) else name)
    return names


def plan_study(
    root_directory: Path,
    *,
    eg: str | None,
    corpus: Path | None,
    work_dir: Path | None,
    engine: str,
    extractor: str | None,
    conf_dirs: Sequence[Path],
    bwe_config: Path | None,
    **recipe_overrides: str | None,
) -> Study:
    """Resolve defaults for the unspecified options, and validate the study. Writes nothing."""
    previous_settings = read_stored_settings(work_dir) if work_dir else {}
    if previous_settings.get("corpus") and not corpus and eg != "demo":
        corpus = Path(previous_settings["corpus"])
    if corpus and not eg and previous_settings.get("corpus") == str(corpus.resolve()):
        eg = previous_settings["eg"]
    eg = eg or ("folder" if corpus else "demo")
    corpus = _resolve_corpus(root_directory, eg, corpus)
    require_choice("--engine", engine, ("native", "kaldi"))
    extractor = extractor or _read_stored_extractors(work_dir)[0]
    is_trainable = extractor in get_trainable_extractor_classes()
    pretrained = {} if is_trainable else _locate_pretrained_models(extractor)
    if not work_dir:  # One per corpus, preset and model, so that runs do not collide.
        name_parts = [format_name_with_hash(corpus) if eg == "folder" and corpus else eg]
        name_parts += [conf_dir.resolve().name for conf_dir in conf_dirs]
        if extractor != DEFAULT_EXTRACTOR_TYPE:
            name_parts.append(
                format_name_with_hash(pretrained["wide"].given) if pretrained else extractor
            )
        work_dir = root_directory / "work" / "-".join(name_parts)
    work_dir = work_dir.resolve()
    _check_work_dir(work_dir, eg, corpus, pretrained)
    kaldi_root = Path(os.environ.get("KALDI_ROOT") or root_directory / ".kaldi").resolve()
    if engine == "kaldi" and os.environ.get("KALDI_ROOT"):
        Kaldi(kaldi_root).require_programs()
    study = Study.from_conf_dirs(
        list_conf_dirs(root_directory, eg, conf_dirs),
        bwe_config,
        {name: Option(value, "command line") for name, value in recipe_overrides.items() if value},
        work_dir=work_dir,
        corpus=corpus,
        eg=eg,
        extractor=PRETRAINED if pretrained else extractor,
        pretrained=pretrained,
        kaldi=kaldi_root if engine == "kaldi" else None,
        start=_resolve_start_directory(corpus, work_dir) if corpus and eg == "folder" else None,
    )
    recipe, system = study.conf.recipe, get_wideband_system(study)
    if pretrained and (recipe.mixed_training or recipe.reducer_study):
        raise BweError(
            "--mixed-training and --reducer-study in recipe.conf need an extractor that "
            f"the recipe trains, not {extractor}; disable them, or omit --extractor"
        )
    if (recipe.forensic_study or recipe.noise_study) and (study.extractor != "tdnn" or study.kaldi):
        raise BweError(
            "--forensic-study and --noise-study in recipe.conf need --extractor tdnn and "
            "--engine native; disable the studies, or use those options"
        )
    if study.kaldi and study.has_student:
        raise BweError("--engine kaldi cannot run the method student; use --engine native")
    if study.kaldi and not issubclass(study.get_extractor_class(system), XVectorExtractor):
        raise BweError(
            f"--engine kaldi supports only TDNNs, not --extractor {extractor}; use --engine native"
        )
    if study.kaldi and study.get_front_end(system).normaliser.subtract != "each":
        raise BweError(
            "--engine kaldi needs --subtract=each in normalise.conf; use --engine native"
        )
    if recipe.mos == "nisqa" and not mos.is_installed(recipe.mos):
        raise BweError(
            "--mos=nisqa in recipe.conf needs a package; install bwe with its extra `mos`"
        )
    return study


def run_preflight_checks(study: Study) -> list[str]:
    """Load any pretrained extractor, and run each channel and external method on a test clip.

    Return the notes to print.
    """
    clip = synthesise_clip(0, 0, 0, 2)
    narrowband_clips = [Narrow(channel)(clip) for channel in study.conf.recipe.channel]
    for extender in study.extenders.values():
        if isinstance(extender, External):
            extender(narrowband_clips[0])
    if not study.pretrained:
        return []
    model_path, extractor = study.pretrained["wide"].given, study.pretrained_extractors["wide"]
    if extractor.rate <= NARROWBAND_RATE:
        raise BweError(
            f"{model_path}: is a model for {extractor.rate} Hz audio, so extension has no effect; "
            "pass a wideband --extractor, or use this model with `bwe embed`"
        )
    load_scorer(model_path, extractor.dim)
    return [extractor.assumptions] if extractor.assumptions else []


def _resolve_corpus(root_directory: Path, eg: str, corpus: Path | None) -> Path | None:
    require_choice("--eg", eg, EGS)
    if eg == "demo" and corpus:
        raise BweError(
            f"--eg demo generates synthetic speakers; omit either --corpus {corpus} or --eg"
        )
    if eg == "folder" and not corpus:
        raise BweError("--eg folder needs your audio; add --corpus DIR")
    default_corpus = root_directory / "work" / "corpora"
    if corpus and corpus != default_corpus and not corpus.is_dir() and eg != "librispeech":
        raise BweError(f"{corpus}: no such directory; check --corpus")
    return corpus.resolve() if corpus else default_corpus if eg in PUBLIC_CORPORA else None


def _resolve_start_directory(corpus: Path, work_dir: Path) -> Path | None:
    """Return the base directory of relative paths in a corpus of data dirs, or else None.

    The candidates are the previous run's base directory and the current directory.
    """
    if not data_dirs.has_data_dirs(corpus):
        return None
    previous_settings, candidates = read_stored_settings(work_dir), [Path.cwd()]
    if previous_start := previous_settings.get("start") or read_start_directory(work_dir):
        is_same_corpus = previous_settings["corpus"] == str(corpus)
        candidates.insert(0 if is_same_corpus else 1, Path(previous_start))
    return data_dirs.find_base_directory(corpus, candidates)


def _locate_pretrained_models(name: str) -> dict[str, PretrainedPaths]:
    """Locate a pretrained extractor, by system type. A work dir may also supply an 8 kHz one."""
    if not (hub.is_on_hub(name) or Path(name).exists()):
        raise BweError(
            f"--extractor {name}: is neither a model's path nor a known name; "
            f"{format_suggestion(name, get_trainable_extractor_classes())}"
        )
    specified_path = locate_system(name)
    # A symlinked file is not resolved: its conf file and weights are found by the link's path.
    specified_path = (
        specified_path.parent.resolve() / specified_path.name
        if specified_path.is_file()
        else specified_path.resolve()
    )
    paths = {"wide": specified_path}
    narrowband_path = resolve_extractor_directory(specified_path, "narrow")
    if narrowband_path != specified_path and find_backend_directory(narrowband_path):
        paths["narrow"] = narrowband_path
    return {
        system_type: PretrainedPaths(
            specified_path, find_model_file(path), find_backend_directory(path)
        )
        for system_type, path in paths.items()
    }


def _check_work_dir(
    work_dir: Path, eg: str, corpus: Path | None, pretrained: dict[str, PretrainedPaths]
) -> None:
    previous_settings = read_stored_settings(work_dir)
    if not previous_settings and any((work_dir / name).exists() for name in ("data", "exp")):
        raise BweError(
            f"{work_dir}: has a data/ or exp/ that the recipe did not create; "
            "choose another --work-dir"
        )
    if previous_settings.get("corpus") and not corpus:
        raise BweError(
            f"{work_dir}: contains a study of the corpus {previous_settings['corpus']}; "
            "choose another --work-dir"
        )
    if corpus and eg not in PUBLIC_CORPORA and work_dir.is_relative_to(corpus):
        raise BweError(f"{work_dir}: is inside the corpus {corpus}; choose a --work-dir outside it")
    if any(paths.model.is_relative_to(work_dir / "exp") for paths in pretrained.values()):
        raise BweError(f"{work_dir}: contains the --extractor model; choose another --work-dir")
