"""An edit of any file that a custom extender uses changes the extender's fingerprint."""

import pytest

from bwe.extend import compute_extender_identity, read_config
from bwe.recipe.corpora.checksums import ChecksumCache

FILES = {
    "myext.py": "import numpy\nfrom mypackage import layers\nclass Ext: ...",
    "mypackage/__init__.py": "",
    "mypackage/layers.py": "def load():\n    from .gain import GAIN\n    return open('weights.pt')",
    "mypackage/gain.py": "GAIN = 1",
    "weights.pt": "",
    "wrapper.sh": 'python3 "$(dirname "$0")/myext.py" "$@"',
    "unused.py": "",
}


@pytest.mark.parametrize(
    "option",
    [
        "class=myext:Ext",
        "class=myext.py:Ext",
        "command=python3 -m myext",
        "command=python3 ~/myext.py {in} {out}",
        "command=bash wrapper.sh {in} {out}",
    ],
)
def test_edit_of_a_dependency_changes_the_fingerprint(tmp_path, monkeypatch, option):
    (tmp_path / "mypackage").mkdir()
    for name, text in (FILES | {"bwe.conf": f"--mine-{option}"}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)

    def compute_identity():
        return compute_extender_identity(read_config("bwe.conf").build_extender("mine"))

    for name, text in FILES.items():
        previous_identity = compute_identity()
        (tmp_path / name).write_text(f"{text}\n# Edited.")
        is_used = name in option or name not in ("unused.py", "wrapper.sh")
        assert (compute_identity() != previous_identity) == is_used, name


def test_edit_of_a_wav_scp_script_changes_the_checksum(tmp_path):
    (tmp_path / "a.wav").write_text("audio")
    entry, checksums = f"cd {tmp_path} && ./convert.sh a.wav |", set()
    for text in ('cat "$1"', 'sox "$1" -t wav - reverse'):
        (tmp_path / "convert.sh").write_text(text)
        checksums.add(ChecksumCache(tmp_path / "cache.json").compute_checksums([entry])[entry])
    assert len(checksums) == 2
