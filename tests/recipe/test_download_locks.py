"""Concurrent runs download and extract the same archive once, and leave no temporary file."""

import tarfile
from concurrent.futures import ThreadPoolExecutor

from bwe.recipe.corpora import download


def test_concurrent_runs_leave_only_the_archive_and_its_contents(tmp_path):
    (tmp_path / "member").mkdir()
    for index in range(50):
        (tmp_path / f"member/{index}").write_bytes(bytes(1000))
    with tarfile.open(tmp_path / "source.tar", "w") as archive:
        archive.add(tmp_path / "member", "member")
    url, output_directory = (tmp_path / "source.tar").as_uri(), tmp_path / "corpora"

    def fetch_corpus(_):
        archive_path = download.download_file(url, output_directory / "corpus.tar")
        download.extract_archive(archive_path, "member", output_directory / "corpus")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch_corpus, range(8)))
    assert sorted(path.name for path in output_directory.iterdir()) == ["corpus", "corpus.tar"]
    assert len(list((output_directory / "corpus").iterdir())) == 50
