"""The task cache: tracks which outputs are up to date, and publishes new ones."""

import json
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bwe.models.work_dir import read_json, read_stored_settings
from bwe.recipe.engine import model_backups
from bwe.recipe.engine.model_backups import WEIGHT_SUFFIXES, CacheRecord, is_model_task
from bwe.recipe.plan.study import Study
from bwe.util.files import compute_digest, compute_file_digest, read_numbered_lines, write_lines

RESULTS_DIRECTORY = "exp/results"
EER_TASK = "results/eer"
_PATH_SETTINGS_MASK = {"corpus": None, "start": None, "models": None}


@dataclass(frozen=True)
class Task[S]:
    """Output files that are built together from `settings` and the outputs of `dependencies`."""

    name: str
    directory: str
    """Output directory, relative to the work dir. Several tasks may share one."""
    payload: S
    """Step-specific input of `Step.run_task`. It is not part of the fingerprint."""
    settings: Any = None
    dependencies: tuple[str, ...] = ()
    engine: str = "native"
    """A change of engine reruns the task but not its dependants, as the outputs are equivalent."""
    sources_digest: str | None = None
    """Set if the task's tables refer to audio outside `directory`: a digest of those paths, or ""
    to inherit them from `dependencies`. If that audio moves, only the tables are rewritten."""


class TaskCache:
    """Stores one JSON cache record per finished task in `.stamps/`.

    A record's `key` covers the step's version, the task's settings and the `id` of each dependency.
    Its `id`, the fingerprint, also covers the bytes of any trained weights, since GPU training is
    non-deterministic. Neither depends on any path.
    """

    def __init__(self, study: Study) -> None:
        self._study, self._work_dir = study, study.work_dir

    def _get_record_path(self, task_name: str) -> Path:
        return self._work_dir / ".stamps" / f"{task_name}.json"

    def read_record(self, task_name: str) -> CacheRecord:
        """Return the cache record of a task, or an empty dict if it has none."""
        return read_json(self._get_record_path(task_name))

    def write_record(self, task_name: str, record: CacheRecord) -> None:
        write_lines(self._get_record_path(task_name), [json.dumps(record)])

    def _read_records(self, subdirectory: str = "") -> dict[str, CacheRecord]:
        root_directory = self._work_dir / ".stamps"
        paths = (root_directory / subdirectory).rglob("[!.]*.json")
        task_names = (
            path.relative_to(root_directory).as_posix().removesuffix(".json") for path in paths
        )
        return {name: self.read_record(name) for name in task_names}

    def compute_key(self, task: Task, version: int) -> str:
        dependency_ids = [self.read_record(name).get("id") for name in task.dependencies]
        return compute_digest([version, task.settings, dependency_ids])

    def _compute_sources_digest(self, task: Task) -> str | None:
        if task.sources_digest is None:
            return None
        dependency_digests = [self.read_record(name).get("sources") for name in task.dependencies]
        return compute_digest([str(self._work_dir), task.sources_digest, dependency_digests])

    def has_valid_outputs(self, task: Task, version: int) -> bool:
        """Return whether the key, engine and file sizes match. Stored paths may still be stale."""
        record = self.read_record(task.name)
        return (
            record.get("key") == self.compute_key(task, version)
            and record["engine"] == task.engine
            and model_backups.has_file_sizes(self._work_dir, record["files"])
        )

    def is_up_to_date(self, task: Task, version: int) -> bool:
        if not self.has_valid_outputs(task, version):
            return False
        record = self.read_record(task.name)
        if task.sources_digest is not None:
            return record.get("sources") == self._compute_sources_digest(task)
        return record["places"][0] == str(self._work_dir) or not _list_scp_files(record)

    def relocate_scp_paths(self, task: Task) -> None:
        """Rewrite the paths in the scp files of a valid task after the work dir has moved."""
        record = self.read_record(task.name)
        old_prefix, new_prefix = (
            f" {Path(work_dir, task.directory)}/"
            for work_dir in (record["places"][0], self._work_dir)
        )
        for name in _list_scp_files(record):
            path = self._work_dir / name
            lines = (
                line.replace(old_prefix, new_prefix, 1) for _, line in read_numbered_lines(path)
            )
            write_lines(path, lines)
            record["files"][name] = path.stat().st_size
        self.write_record(task.name, record | {"places": [str(self._work_dir)]})

    def get_temp_directory(self, task: Task, version: int) -> Path:
        """Return the task's build directory. A rerun with the same key and engine reuses it."""
        key = self.compute_key(task, version)
        return self._work_dir / ".tmp" / task.name / f"{key}.{task.engine}"

    def publish_outputs(self, task: Task, version: int) -> None:
        """Move the task's outputs, except dot files, to its directory, and write its record."""
        temp_directory = self.get_temp_directory(task, version)
        key = self.compute_key(task, version)
        file_sizes, weight_digests = {}, []
        for path in sorted(temp_directory.rglob("*")):
            relative_path = path.relative_to(temp_directory)
            if path.is_file() and not any(part.startswith(".") for part in relative_path.parts):
                file_sizes[str(task.directory / relative_path)] = path.stat().st_size
                if path.suffix in WEIGHT_SUFFIXES:
                    weight_digests.append(compute_file_digest(path))
        upstream = {
            ancestor
            for dependency in task.dependencies
            for ancestor in (dependency, *self.read_record(dependency)["upstream"])
        }
        record = {
            "key": key,
            "id": compute_digest([key, weight_digests]),
            "engine": task.engine,
            "folder": task.directory,
            "files": file_sizes,
            "places": [str(self._work_dir)],
            "sources": self._compute_sources_digest(task),
            "upstream": sorted(upstream),
        }
        old_record = self.read_record(task.name)
        if task.sources_digest is not None and old_record.get("key") == key:
            # Only the paths changed. A migrated id cannot be recomputed, so it must survive a
            # kill: the old record is marked invalid instead of being deleted.
            record["id"] = old_record["id"]
            self.write_record(task.name, old_record | {"engine": None})
        else:
            self.invalidate_task(task.name)
        for name in file_sizes:
            (self._work_dir / name).parent.mkdir(parents=True, exist_ok=True)
            (temp_directory / Path(name).relative_to(task.directory)).replace(self._work_dir / name)
        self.write_record(task.name, record)
        shutil.rmtree(temp_directory)

    def invalidate_task(self, task_name: str) -> None:
        """Delete a task's output files and its cache record."""
        for relative_path in self.read_record(task_name).get("files", ()):
            (self._work_dir / relative_path).unlink(missing_ok=True)
        self._get_record_path(task_name).unlink(missing_ok=True)

    def commit_settings(self, valid_tasks: Collection[str] = ()) -> None:
        """Save the run's settings. If they changed, delete all results except `valid_tasks`.

        A change of the corpus path or the start directory alone deletes nothing.
        """
        previous_settings, settings = read_stored_settings(self._work_dir), self._study.to_json()
        if previous_settings | _PATH_SETTINGS_MASK != settings | _PATH_SETTINGS_MASK:
            for name in self._read_records("results").keys() - valid_tasks:
                self.invalidate_task(name)
        elif list(previous_settings.get("models", ())) != list(settings["models"]):
            self.invalidate_results({EER_TASK} - set(valid_tasks))
        if previous_settings != settings:
            self._study.save()

    def invalidate_results(self, changed_tasks: set[str]) -> None:
        """Delete the result tables and the report if they depend on `changed_tasks`."""
        for name, record in self._read_records("results").items():
            if changed_tasks & {name, *record["upstream"]}:
                self.invalidate_task(name)

    def invalidate_colocated_tasks(self, tasks: list[Task]) -> dict[str, Path]:
        """Delete the dependants of `tasks` in the same directory, such as a data dir's features.

        Models among `tasks` or those dependants are backed up first. Return the backup directories,
        by task name.
        """
        records, backup_directories = self._read_records(), {}

        def list_dependants(name: str, directory: str) -> list[str]:
            return [
                candidate
                for candidate, candidate_record in records.items()
                if candidate_record["folder"] == directory and name in candidate_record["upstream"]
            ]

        dependants = [name for task in tasks for name in list_dependants(task.name, task.directory)]
        task_names = dict.fromkeys([*(task.name for task in tasks), *dependants])
        for name in filter(is_model_task, task_names):
            if record := records.get(name):
                dependant_records = [records[d] for d in list_dependants(name, record["folder"])]
                backup = model_backups.backup_model(self._work_dir, name, record, dependant_records)
                if backup:
                    backup_directories[name] = backup
        for name in dependants:
            self.invalidate_task(name)
        return backup_directories


def _list_scp_files(record: CacheRecord) -> list[str]:
    return [name for name in record["files"] if name.endswith(".scp")]
