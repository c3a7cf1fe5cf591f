"""Resumable download, checksum verification and extraction of public archives."""

import fcntl
import hashlib
import http.client
import os
import shutil
import tarfile
import tempfile
import urllib.error
import urllib.request
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bwe.errors import BweError
from bwe.util.progress import open_progress_bar

_MAX_STALLED_ATTEMPTS, _TIMEOUT_SECONDS, _BLOCK_BYTES = 4, 60, 1 << 20
_HTTP_PARTIAL_CONTENT, _HTTP_RANGE_NOT_SATISFIABLE = 206, 416


@contextmanager
def _lock_output(path: Path) -> Iterator[None]:
    """Exclude other processes that create `path`. The lock file is deleted on release."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = path.with_name(f".{path.name}.lock")
    while True:
        with lock_path.open("a") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            try:  # Retry if the previous holder deleted the file while this process waited.
                if not os.path.samestat(os.fstat(lock_file.fileno()), lock_path.stat()):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
            finally:
                lock_path.unlink()
            return


def download_file(url: str, path: Path, md5: str | None = None) -> Path:
    """Download `url` to `path`, unless it exists. An interrupted download resumes `<path>.part`."""
    if path.exists():
        _verify_md5(path, md5, "delete it and rerun")
        return path
    partial_path = path.with_name(f"{path.name}.part")
    with _lock_output(path):
        if path.exists():  # Another process downloaded it while this one waited for the lock.
            return path
        partial_path.touch()
        stalled_count = 0
        while True:
            previous_size = partial_path.stat().st_size
            try:
                _resume_download(url, partial_path)
                break
            except (
                urllib.error.URLError,
                http.client.HTTPException,
                TimeoutError,
                ConnectionError,
            ) as error:
                stalled_count += partial_path.stat().st_size <= previous_size
                if stalled_count == _MAX_STALLED_ATTEMPTS:
                    if not partial_path.stat().st_size:
                        partial_path.unlink()
                    raise BweError(
                        f"{url}: cannot be fetched ({getattr(error, 'reason', error)}); "
                        "rerun to resume, set a mirror in conf/corpora.conf, "
                        f"or save the file as {path}"
                    ) from None
        try:
            _verify_md5(partial_path, md5, "rerun to fetch it again")
        except BweError:
            partial_path.unlink()
            raise
        partial_path.replace(path)
    return path


def _resume_download(url: str, partial_path: Path) -> None:
    offset = partial_path.stat().st_size
    request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == _HTTP_RANGE_NOT_SATISFIABLE:
            return
        raise
    is_resumed = response.status == _HTTP_PARTIAL_CONTENT
    with (
        response,
        partial_path.open("ab" if is_resumed else "wb") as file,
        open_progress_bar(partial_path.stem) as progress,
    ):
        total_bytes = file.tell() + int(response.headers.get("Content-Length", 0))
        while block := response.read(_BLOCK_BYTES):
            file.write(block)
            progress(file.tell(), max(total_bytes, file.tell()), "")
        if file.tell() < total_bytes:
            raise ConnectionError("the connection closed before the end of the file")


def _verify_md5(path: Path, expected_md5: str | None, hint: str) -> None:
    if expected_md5:
        with path.open("rb") as file:
            actual_md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        if actual_md5.hexdigest() != expected_md5:
            raise BweError(
                f"{path}: has the MD5 sum {actual_md5.hexdigest()}, not {expected_md5}; {hint}"
            )


def extract_archive(archive_path: Path, member_directory: str, output_directory: Path) -> None:
    """Extract the archive's `member_directory`, and rename it atomically to `output_directory`."""
    parent_directory, prefix = output_directory.parent, f".unpacking.{output_directory.name}."
    with _lock_output(output_directory):
        if output_directory.exists():  # Another process extracted it first.
            return
        for stale_directory in parent_directory.glob(f"{prefix}*"):
            shutil.rmtree(stale_directory)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=parent_directory) as temp_directory:
            _extract_members(archive_path, temp_directory)
            Path(temp_directory, member_directory).replace(output_directory)


def _extract_members(archive_path: Path, output_directory: str) -> None:
    try:
        if archive_path.suffix == ".zip":
            with zipfile.ZipFile(archive_path) as zip_file:
                zip_file.extractall(output_directory)
        else:
            with tarfile.open(archive_path) as tar_file:
                tar_file.extractall(output_directory, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise BweError(
            f"{archive_path}: cannot be unpacked ({error}); delete it and rerun"
        ) from None
