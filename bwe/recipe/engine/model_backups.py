"""Backups of the models that a rerun replaces, restored if their settings and data recur."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bwe.util.files import write_lines

BACKUP_DIRECTORY = "exp/replaced"
WEIGHT_SUFFIXES = (".safetensors", ".onnx")
_MODEL_TASK_PREFIXES = ("train/", "enhance/", "exp/cvae/")
_RECORD_FILE = ".stamp.json"
type CacheRecord = dict[str, Any]


def is_model_task(task_name: str) -> bool:
    return task_name.startswith(_MODEL_TASK_PREFIXES)


def _get_file_sizes(record: CacheRecord) -> dict[Path, int]:
    """Return the size in bytes of each output file, by its path relative to the task directory."""
    return {
        Path(path).relative_to(record["folder"]): size for path, size in record["files"].items()
    }


def has_file_sizes(directory: Path, sizes: Mapping[Any, int]) -> bool:
    """Return whether each path in `sizes`, relative to `directory`, is a file of that size."""
    return all(
        (path := directory / name).is_file() and path.stat().st_size == size
        for name, size in sizes.items()
    )


def _copy_files(
    relative_paths: Iterable[Path], source_directory: Path, target_directory: Path
) -> None:
    for path in relative_paths:
        if (source_directory / path).is_file():
            (target_directory / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source_directory / path, target_directory / path)


def backup_model(
    work_dir: Path, task_name: str, record: CacheRecord, dependant_records: Iterable[CacheRecord]
) -> Path | None:
    """Copy a model and the outputs of `dependant_records` (back end, exports) to a backup.

    Return the backup directory, or None if the model's weights have been deleted.
    """
    model_directory = work_dir / record["folder"]
    weight_paths = (path for path in _get_file_sizes(record) if path.suffix in WEIGHT_SUFFIXES)
    if not any((model_directory / path).is_file() for path in weight_paths):
        return None
    backup_directory = work_dir / BACKUP_DIRECTORY / f"{Path(task_name).name}-{record['id'][:8]}"
    for task_record in (record, *dependant_records):
        _copy_files(_get_file_sizes(task_record), model_directory, backup_directory)
    write_lines(backup_directory / _RECORD_FILE, [json.dumps(record | {"task": task_name})])
    return backup_directory


def restore_model(work_dir: Path, task_name: str, key: str, temp_directory: Path) -> Path | None:
    """Copy the backup whose cache key is `key` into `temp_directory`.

    Return the backup directory, or None if no complete backup matches.
    """
    for record_path in sorted(work_dir.glob(f"{BACKUP_DIRECTORY}/*/{_RECORD_FILE}")):
        record, backup_directory = json.loads(record_path.read_bytes()), record_path.parent
        is_match = (record["task"], record["key"]) == (task_name, key)
        if is_match and has_file_sizes(backup_directory, sizes := _get_file_sizes(record)):
            _copy_files(sizes, backup_directory, temp_directory)
            return backup_directory
    return None
