"""Format detection: by signature bytes, or by suffix for headerless files."""

import re
from typing import Literal, NamedTuple

HEADER_BYTES = 4096
"""Number of leading bytes that suffices to match any signature."""
MAX_TAG_BYTES = 512
"""Up to this many bytes after the end of the audio are treated as a tag or padding."""
MIN_PLACEHOLDER_SIZE = 0x7F000000
"""Programs that write to a pipe declare a size of 0, or of at least this value."""

SIGNATURES = {
    "WAV": rb"R(?:IFF|IFX|F64)....WAVE",
    "FLAC": rb"fLaC[\0\x80]\0\0\x22",
    "Ogg": rb"OggS\0\x02\0{8}(?:(?!OggS\0[^\x02]).)*",  # The first page of each of its tracks.
    "MP4": rb"\0\0\0.ftyp",
    "SPHERE": rb"NIST_1A\n",
    "ID3": rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}",
    "Matroska": rb"\x1a\x45\xdf\xa3.{1,40}\x42\x82",
    "AIFF": rb"FORM....AIF[FC]",
    "AU": rb"\.snd\0\0.{6}\0\0\0",
    "CAF": rb"caff\0\x01\0\0desc",
    "Wave64": rb"riff\x2e\x91\xcf\x11",
    "AMR": rb"#!AMR(?:-WB)?\n",
    "ASF": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    # An MP3 or AAC frame header. Raw samples can match it by chance.
    "MPEG": rb"\xff[\xe2\xe3\xf0-\xf3\xf8-\xfb]",
}
XING_FRAME = rb"\xff...\0{9,32}(?:Xing|Info)\0\0\0(.)(....)"
"""The first frame of most MP3 files. Captures the flags and the frame count (if bit 0 is set)."""

_SIZE_FIELDS: dict[str, tuple[bytes, Literal["big", "little"]]] = {
    "AIFF": (rb"FORM(....)", "big"),
    "AU": (rb"\.snd....(....)", "big"),
    "CAF": (rb"data(\0{4}....)", "big"),
    "Wave64": (rb"riff.{12}(.{8})", "little"),
    "Matroska": (rb"\x18\x53\x80\x67\x01(.{7})", "big"),  # The Segment element.
    "ASF": (rb"\xa1\xdc\xab\x8c.{36}(.{8})", "little"),  # The File Properties object.
}


class HeaderlessFormat(NamedTuple):
    """The encoding of a headerless file. `codec` is a libsndfile subtype or an FFmpeg demuxer."""

    codec: str
    rate: int = 8000
    bits_per_sample: int = 0
    """Set for G.726 only."""


_SLN_RATES = {12: 12000, 16: 16000, 24: 24000, 32: 32000, 44: 44100, 48: 48000, 96: 96000}
HEADERLESS_FORMATS = {
    **dict.fromkeys((".ulaw", ".ul", ".ulw", ".mu", ".mulaw", ".pcmu"), HeaderlessFormat("ULAW")),
    **dict.fromkeys((".alaw", ".al", ".alw", ".pcma"), HeaderlessFormat("ALAW")),
    **dict.fromkeys((".sln", ".slin"), HeaderlessFormat("PCM_16")),
    **{f".sln{khz}": HeaderlessFormat("PCM_16", rate) for khz, rate in _SLN_RATES.items()},
    ".sln192": HeaderlessFormat("PCM_16", 192000),
    ".vox": HeaderlessFormat("VOX_ADPCM"),
    ".gsm": HeaderlessFormat("gsm"),
    ".g722": HeaderlessFormat("g722", 16000),
    ".g723": HeaderlessFormat("g723_1"),
    **{
        f".g726-{8 * bits}": HeaderlessFormat("g726le", bits_per_sample=bits)
        for bits in (2, 3, 4, 5)
    },
    ".g729": HeaderlessFormat("g729"),
}
"""Formats by suffix, following the conventions of Asterisk, FreeSWITCH and SoX."""

CODEC_SUFFIX_HINT = "use its codec as the suffix, such as .ulaw, .alaw, .sln (8 kHz PCM) or .sln16"
UNSUPPORTED_SUFFIXES = {
    **dict.fromkeys(
        (".raw", ".pcm", ".g711", ".g726"),
        f"has no header, and its suffix does not identify the encoding; {CODEC_SUFFIX_HINT}",
    ),
    **dict.fromkeys(
        (".ilbc", ".siren7", ".siren14", ".g719"),
        "uses an unsupported codec; convert it with `asterisk -rx 'file convert IN OUT.wav'`",
    ),
}
"""Suffixes of rejected headerless files, each mapped to its error message."""

_CONTAINER_SUFFIXES = """
.wav .wave .wav16 .wav49 .rf64 .w64 .flac .sph .aif .aiff .aifc .au .snd .caf
.opus .ogg .oga .spx .mp2 .mp3 .aac .ac3 .amr .awb .wma .wv .ape .dss .qcp .lbc
.m4a .m4b .mp4 .mov .3gp .3gpp .3ga .3g2 .webm .weba .mka .mkv
"""
AUDIO_SUFFIXES = {*_CONTAINER_SUFFIXES.split(), *HEADERLESS_FORMATS, *UNSUPPORTED_SUFFIXES}


def detect_container(header: bytes) -> str:
    """Return the key of the entry in `SIGNATURES` that matches `header`, or an empty string."""
    for container, signature in SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            return container
    return ""


def parse_declared_size(container: str, header: bytes) -> int:
    """Return the minimum file size in bytes that `header` declares, or 0 if it is unknown.

    WAV is handled by `bwe.audio.wav`.
    """
    if container not in _SIZE_FIELDS:
        return 0
    pattern, byte_order = _SIZE_FIELDS[container]
    match = re.search(pattern, header, re.DOTALL)
    size = int.from_bytes(match[1], byte_order) if match else 0
    return size if size < MIN_PLACEHOLDER_SIZE else 0


def get_suffix(name: str) -> str:
    """Return the lower-case suffix of `name`. `Path` is too slow for a million names."""
    return name[name.rfind(".") :].lower()
