"""Speaker verification on telephone calls. docs/python.md lists the public API.

>>> import bwe
>>> store = bwe.SpeakerStore("speakers.db", bwe.load_model("campplus.onnx"))
>>> store.enrol_speaker("alice", ["a.wav", "b.wav"])
2
>>> store.verify_speaker("alice", "call.wav").score
0.84
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bwe.audio import Audio as Audio
    from bwe.diarisation.parties import Party as Party
    from bwe.errors import BweError as BweError
    from bwe.models.speaker_model import SpeakerModel as SpeakerModel
    from bwe.models.speaker_model import load_model as load_model
    from bwe.store.enrolment import EnrolmentError as EnrolmentError
    from bwe.store.speaker_store import Match as Match
    from bwe.store.speaker_store import SpeakerStore as SpeakerStore

# Both libraries read these on import, which a dependency such as speechmos may trigger.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_MODULES = {
    "Audio": "bwe.audio",
    "BweError": "bwe.errors",
    "EnrolmentError": "bwe.store.enrolment",
    "Match": "bwe.store.speaker_store",
    "Party": "bwe.diarisation.parties",
    "SpeakerModel": "bwe.models.speaker_model",
    "SpeakerStore": "bwe.store.speaker_store",
    "load_model": "bwe.models.speaker_model",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    """Import a public name when it is first used."""
    if name not in _MODULES:
        raise AttributeError(f"module 'bwe' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
