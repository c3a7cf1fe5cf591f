"""Listing and subsampling the clips of a set."""

from pathlib import Path
from urllib.parse import unquote

from bwe.augment.codecs import Codec
from bwe.errors import BweError
from bwe.forensic.codec import probe_codec
from bwe.pipe.reading import parse_archive_location
from bwe.pipe.sources import ClipSource, list_sources
from bwe.util.sampling import subsample_evenly

_MAX_CLIPS = 5000
_MAX_CLIPS_PER_SPEAKER = 16


def list_set_sources(set_name: str, directory: Path, audio_channel: int) -> list[ClipSource]:
    """Return the clips of the set that the user passes as `--<set_name>`."""
    sources = list_sources(directory, audio_channel)
    speakers = {source.speaker for source in sources}
    if "" in speakers and len(speakers) > 1:
        raise BweError(
            f"{directory}: has audio files both at its top level and in speaker directories; "
            "use one layout"
        )
    if len(sources) > _MAX_CLIPS:
        raise BweError(
            f"{directory}: has {len(sources)} clips, past the limit of {_MAX_CLIPS}; use fewer"
        )
    if set_name in ("calibration", "validation") and len(speakers) < 2:
        raise BweError(f"{directory}: --{set_name} needs a directory for each speaker")
    return sources


def subsample_by_speaker(sources: list[ClipSource], clip_count: int) -> list[ClipSource]:
    """Return about `clip_count` clips, of as many speakers as can have four clips each."""
    groups: dict[str, list[ClipSource]] = {}
    for source in sources:
        groups.setdefault(source.speaker, []).append(source)
    selected = subsample_evenly(list(groups.values()), max(clip_count // 4, 2))
    per_speaker = min(max(round(clip_count / len(selected)), 2), _MAX_CLIPS_PER_SPEAKER)
    return [source for group in selected for source in subsample_evenly(group, per_speaker)]


def get_session(source: ClipSource) -> str:
    """Return a clip's session. All of a speaker's clips with no session label share one."""
    clip_names = source.key, unquote(source.key, errors="surrogateescape")
    return source.speaker if source.session in clip_names else source.session


def probe_source_codec(source: ClipSource) -> Codec | None:
    """Return the codec of a clip's file. That of a command or an archive is unknown."""
    name = source.pipe.source
    if name.endswith("|") or parse_archive_location(name):
        return None
    with Path(name).open("rb") as file:
        return probe_codec(file, name)
