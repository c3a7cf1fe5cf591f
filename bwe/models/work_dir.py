"""A work dir's format version and extractor location, for commands outside the recipe."""

import json
from pathlib import Path
from typing import Any

from bwe.errors import BweError

FORMAT_VERSION = 3
_MIN_FORMAT_VERSION = 2
SETTINGS_FILE = "settings.json"


def read_json(path: Path) -> Any:
    """Return the content of an optional JSON file of a work dir, or {} if it does not exist."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def read_stored_settings(work_dir: Path) -> dict[str, Any]:
    """Return the settings of the last run in `work_dir`, or an empty dict if there was none."""
    path = work_dir / SETTINGS_FILE
    if not path.exists():
        return {}
    try:
        settings = json.loads(path.read_bytes())
        version = int(settings["version"])
    except ValueError, KeyError, TypeError:
        version = 0
    if version < _MIN_FORMAT_VERSION:
        raise BweError(f"{path}: was not written by this recipe; choose another --work-dir")
    if version > FORMAT_VERSION:
        raise BweError(f"{path}: has format version {version}; upgrade bwe to use this work dir")
    return settings


def format_system_name(system_type: str, extractor_type: str) -> str:
    """Return a system's directory name under exp/, which differs for each `extractor_type`."""
    return system_type if extractor_type == "tdnn" else f"{system_type}-{extractor_type}"


def resolve_extractor_directory(system: Path, system_type: str = "wide") -> Path:
    """Return the last run's extractor directory if `system` is a work dir, else `system`."""
    if not ((system / SETTINGS_FILE).is_file() and (system / "exp").is_dir()):
        return system
    extractor_type = read_stored_settings(system)["extractor"]
    return system / "exp" / format_system_name(system_type, extractor_type)
