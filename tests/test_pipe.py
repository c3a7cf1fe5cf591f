import shlex
from pathlib import Path

import kaldi_io
import numpy as np
import pytest

from bwe.audio import decode_audio, read_audio, write_audio
from bwe.augment import Mix, Narrow, Reverb, Speed, synthetic
from bwe.data import DataDir, tools
from bwe.errors import BweError
from bwe.extend import METHODS, get_extender_class
from bwe.features import Mfcc
from bwe.pipe.data_dirs import build_utterance_pipe
from bwe.pipe.entry import Pipe, run_pipes


@pytest.mark.parametrize("method", METHODS)
def test_shell_and_in_process_pipes_give_same_samples(data_dir, run_command, method):
    pipe = Pipe(DataDir.read(data_dir).wav["s0-0"], (get_extender_class(method)(),))
    assert Pipe.parse(str(pipe)) == pipe
    shell_audio = decode_audio(run_command("sh", "-c", str(pipe)[:-1], cwd="/").stdout, "")[0]
    np.testing.assert_array_equal(shell_audio.samples, pipe.load_audio().samples)


def test_transform_chain_after_external_command(tmp_path, speech, run_command):
    paths = [tmp_path / name for name in ("a |'b.flac", 'room "1".wav', "--noise=$x.wav")]
    for path, audio in zip(
        paths, (speech, synthetic.generate_room(0), synthetic.generate_noise(0)), strict=True
    ):
        write_audio(path, audio)
    steps = Speed(0.9), Reverb(str(paths[1])), Mix(str(paths[2]), 5, 0.3), Narrow("g711")
    pipe = Pipe(f"sox {shlex.quote(str(paths[0]))} -t wav - |", steps)
    assert Pipe.parse(str(pipe)) == pipe
    shell_audio = decode_audio(run_command("sh", "-c", str(pipe)[:-1]).stdout, "")[0]
    np.testing.assert_array_equal(
        shell_audio.samples, Pipe(str(paths[0]), steps).load_audio().samples
    )


@pytest.mark.parametrize("args_text", ["$FILE up |", "a.wav up | sox - -t wav - |", "*.wav up |"])
def test_entry_with_shell_syntax_is_not_parsed_into_steps(args_text):
    assert Pipe.parse(f"python -P -m bwe.pipe {args_text}").steps == ()


def test_run_pipes_with_shared_prefixes_matches_separate_runs(data_dir):
    rng, sources = np.random.default_rng(0), list(DataDir.read(data_dir).wav.values())[:2]
    pipes = [
        Pipe(rng.choice(sources), tuple(Speed(f) for f in rng.choice([0.9, 1.1], rng.integers(4))))
        for _ in range(40)
    ]
    for index, audio in run_pipes(enumerate(pipes)):
        np.testing.assert_array_equal(audio.samples, pipes[index].load_audio().samples)


@pytest.mark.parametrize("command", ["echo broken >&2; false |", "false | cat |"])
def test_failed_command_error_names_utterance(command):
    with pytest.raises(BweError, match=r"utt7: the command .* failed with status 1"):
        next(run_pipes([("utt7", Pipe(command))]))


def test_kaldi_reads_bwe_apply_output(data_dir, tmp_path, run_command, repo_root):
    (data_dir / "feats.scp").write_text((data_dir / "utt2spk").read_text())
    before = {path: path.read_bytes() for path in data_dir.iterdir()}
    (tmp_path / "my.conf").write_text("--method=nbwe\n--alpha=1.5\n")
    args = "--config", tmp_path / "my.conf", data_dir, tmp_path / "out"
    run_command(repo_root / "local/bwe_apply.py", *args)
    assert {path: path.read_bytes() for path in data_dir.iterdir()} == before
    data = tools.validate(tmp_path / "out")
    assert "feats.scp" not in data.tables
    assert "nbwe --alpha=1.5" in data.wav["s0-0"]
    run_command("compute-mfcc-feats", "--dither=0", "scp:out/wav.scp", "ark:a.ark", cwd=tmp_path)
    features = dict(kaldi_io.read_mat_ark(str(tmp_path / "a.ark")))
    assert features.keys() == data.utt2spk.keys()
    for utt, expected in features.items():
        np.testing.assert_allclose(
            Mfcc(dither=0)(build_utterance_pipe(data, utt).load_audio()), expected, atol=0.02
        )


def test_bwe_apply_rejects_source_as_output(data_dir, expect_error, repo_root):
    assert "is the source" in expect_error(
        repo_root / "local/bwe_apply.py", data_dir, f"{data_dir}/."
    )


def test_segments_match_extract_segments(data_dir, tmp_path, run_command):
    (data_dir / "wav.scp").write_text(f"rec {DataDir.read(data_dir).wav['s0-0']}\n")
    (data_dir / "utt2spk").write_text("a s\nb s\n")
    (data_dir / "segments").write_text("a rec 0.25 1.00\nb rec 1.0 9\n")
    (tmp_path / "out.scp").write_text("a a.wav\n")
    run_command(
        "extract-segments", "scp:data/wav.scp", "data/segments", "scp:out.scp", cwd=tmp_path
    )
    data = DataDir.read(data_dir)
    np.testing.assert_array_equal(
        build_utterance_pipe(data, "a").load_audio().samples, read_audio(tmp_path / "a.wav").samples
    )
    with pytest.raises(BweError, match="exceeds the recording's end"):
        build_utterance_pipe(data, "b").load_audio()


def test_write_audio_option_matches_pipe_output(tmp_path, repo_root, data_dir, run_command):
    for name, options in {"piped": [], "written": ["--write-audio"]}.items():
        args = "--method", "nbwe", *options, data_dir, tmp_path / name
        run_command(repo_root / "local/bwe_apply.py", *args)
    piped, written = (DataDir.read(tmp_path / name).wav for name in ("piped", "written"))
    for utt, entry in piped.items():
        np.testing.assert_array_equal(
            read_audio(Path(written[utt])).samples, Pipe.parse(entry).load_audio().samples
        )
    result = run_command("wav-to-duration", f"scp:{tmp_path}/written/wav.scp", "ark,t:-")
    assert set(result.stdout.split()[1::2]) == {b"1.5"}
