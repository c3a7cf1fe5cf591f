import struct

import kaldi_io
import numpy as np
import pytest

from bwe.data import read_table, write_table
from bwe.data.ark import ArkWriter, read_ark, read_array
from bwe.errors import BweError

MATRIX = np.random.default_rng(0).normal(3, 10, (50, 7)).astype(np.float32)


def write_ark(directory, array, **options):
    with (directory / "a.ark").open("wb") as file:
        writer = ArkWriter(file, directory / "a.ark")
        for key in ("é", "z"):
            writer.write(key, array, **options)
    write_table(directory / "a.scp", writer.index)
    return writer.index


def test_kaldi_io_reads_written_archive(tmp_path):
    write_ark(tmp_path, MATRIX)
    np.testing.assert_array_equal(dict(kaldi_io.read_mat_scp(str(tmp_path / "a.scp")))["z"], MATRIX)
    index = write_ark(tmp_path, MATRIX[0])
    np.testing.assert_array_equal(kaldi_io.read_vec_flt(index["z"]), MATRIX[0])


def test_kaldi_reads_compressed_matrices(tmp_path, run_command):
    write_ark(tmp_path, MATRIX, compress=True)
    run_command("copy-feats", f"scp:{tmp_path}/a.scp", f"ark,scp:{tmp_path}/b.ark,{tmp_path}/b.scp")
    copied = kaldi_io.read_mat(read_table(tmp_path / "b.scp")["z"])
    np.testing.assert_allclose(copied, MATRIX, atol=np.ptp(MATRIX) / 65535)


@pytest.mark.parametrize("method", [2, 3, 5])  # CM, CM2 and CM3
def test_decompression_matches_kaldi(tmp_path, run_command, method):
    write_ark(tmp_path, MATRIX)
    options = ["--compress=true", f"--compression-method={method}"]
    run_command("copy-feats", *options, "scp:a.scp", "ark,scp:b.ark,b.scp", cwd=tmp_path)
    run_command("copy-feats", "scp:b.scp", "ark:c.ark", cwd=tmp_path)
    expected = dict(kaldi_io.read_mat_ark(str(tmp_path / "c.ark")))["z"]
    location = f"{tmp_path}/{read_table(tmp_path / 'b.scp')['z']}"
    np.testing.assert_allclose(read_array(location), expected, atol=1e-4)
    np.testing.assert_allclose(read_array(location, slice(9, 99)), expected[9:], atol=1e-4)


@pytest.mark.parametrize("row_count", [2**31 - 1, -1, 2])
def test_rejects_invalid_matrix_size(tmp_path, row_count):
    (tmp_path / "a").write_bytes(b"\0BFM " + struct.pack("<bibi", 4, row_count, 4, 2**30))
    with pytest.raises(BweError, match="is truncated"):
        read_array(tmp_path / "a")


def test_text_archives_and_ranges_match_kaldi(tmp_path, run_command):
    write_ark(tmp_path, MATRIX)
    run_command("copy-feats", "scp:a.scp", f"ark,t,scp:{tmp_path}/t.ark,t.scp", cwd=tmp_path)
    for scp in ("a.scp", "t.scp"):
        location = read_table(tmp_path / scp)["z"]
        np.testing.assert_allclose(read_array(location), MATRIX, rtol=1e-6)
        for span in ("[3:5]", "[3:5,0:2]", "[:,6:6]"):
            write_table(tmp_path / "r.scp", {"r": location + span})
            run_command("copy-feats", "scp:r.scp", "ark:r.ark", cwd=tmp_path)
            expected = dict(kaldi_io.read_mat_ark(str(tmp_path / "r.ark")))["r"]
            np.testing.assert_allclose(read_array(location + span), expected, rtol=1e-6)
    assert [key for key, *_ in read_ark(tmp_path / "t.ark")] == ["z", "é"]
