import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest
import soundfile
import torch
from threadpoolctl import threadpool_limits

from bwe import load_model
from bwe.audio import Audio, write_audio
from bwe.augment import Narrow
from bwe.augment.amr import find_amr_encoder
from bwe.embed.frame_extractor import FrontEnd
from bwe.errors import BweError
from bwe.features import EnergyVad, Fbank, Normaliser
from bwe.recipe.corpora.demo import synthesise_clip
from bwe.recipe.report.results import read_tsv

sys.path.append(str(Path(__file__).with_name("support")))  # The fork server imports from it too.
from forking import run_forked

ROOT = Path(__file__).resolve().parent.parent
SCHEDULER_DAEMONS = {"slurm": "slurmctld", "sge": "sge_qmaster"}
PATH = os.pathsep.join(
    map(str, [Path(sys.executable).parent, os.environ["PATH"], ROOT / ".kaldi/bin"])
)
torch.set_num_threads(1)  # The pytest workers use every core, so more threads would only contend.
threadpool_limits(1, "blas")  # As in the commands, whose sums would otherwise round differently.


def _run_process(*command, stdin=None, cwd=None, env=None, fork=True):
    """Fork `bwe` and run.sh (see support/forking.py), or start a new process for any other program.

    `stdin`, `env` or `fork=False` starts a new process for those two as well.
    Importing kaldi_io sets KALDI_ROOT to a directory on its author's machine, so it is cleared.
    """
    command = list(map(str, command))
    full_env = os.environ | {"PATH": PATH, "KALDI_ROOT": ""} | (env or {})
    if fork and stdin is None and env is None and command[0] in ("bwe", str(ROOT / "run.sh")):
        return run_forked(command, cwd, full_env)
    return subprocess.run(
        command, input=stdin, capture_output=True, cwd=cwd, check=False, env=full_env
    )


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Redirect the user's cache, where `bwe compare` stores embeddings, to a temp directory.

    Forked commands receive a copy of `os.environ`, so they use that directory too.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def repo_root():
    return ROOT


@pytest.fixture(scope="session")
def run_command():
    """Run a `bwe` or Kaldi command, assert that it exits with `status`, and return its result."""

    def run_command(*command, status=0, **options):
        result = _run_process(*command, **options)
        assert result.returncode == status, result.stderr.decode()
        return result

    return run_command


@pytest.fixture(scope="session")
def expect_error():
    """Run a command that must fail with one message, and return that message."""

    def expect_error(*command, **options):
        result = _run_process(*command, **options)
        lines = result.stderr.decode().strip().splitlines()
        errors = [line for line in lines if "error: " in line]
        assert result.returncode != 0
        assert b"Traceback" not in result.stderr, result.stderr.decode()
        assert len(errors) == 1, lines
        return errors[0]

    return expect_error


@pytest.fixture(scope="session")
def speech():
    return synthesise_clip(0, 0, 0, 4).quantise()


@pytest.fixture(scope="session")
def narrowband_speech(speech):
    return Narrow()(speech)


@pytest.fixture(scope="session")
def amr_encoder():
    try:
        find_amr_encoder()
    except BweError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def write_onnx():
    """Write an ONNX model from its text and weights."""

    def write_onnx(path, text, metadata=None, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> net {text}')
        for name, array in weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        onnx.helper.set_model_props(model, metadata or {})
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path)
        return path

    return write_onnx


@pytest.fixture(scope="session")
def pretrained_model(tmp_path_factory, write_onnx):
    """An untrained model in 3D-Speaker's format: the normalised covariance of 16 pooled bands."""
    text = """(float[B, T, 80] feature) => (float[B, 256] embedding) {
        pooled = MatMul(feature, bands)
        centre = ReduceMean<axes = [2]>(pooled)
        centred = Sub(pooled, centre)
        transposed = Transpose<perm = [0, 2, 1]>(centred)
        products = MatMul(transposed, centred)
        flat = Flatten(products)
        norm = ReduceL2<axes = [1]>(flat)
        embedding = Div(flat, norm)
    }"""
    bands = np.eye(16, dtype=np.float32).repeat(5, axis=0)
    return write_onnx(tmp_path_factory.mktemp("released") / "net.onnx", text, bands=bands)


@pytest.fixture
def data_dir(tmp_path):
    """A minimal data dir of 8 kHz clips, whose audio paths contain shell metacharacters."""
    directory, audio_directory = tmp_path / "data", tmp_path / "it's a $HOME `é` JOB"
    directory.mkdir()
    utts = {f"s{speaker}-{clip}": (speaker, clip) for speaker in range(3) for clip in range(2)}
    for utt, (speaker, clip) in utts.items():
        audio = Narrow()(synthesise_clip(speaker, 0, clip, 1.5))
        write_audio(audio_directory / f"{utt}.wav", audio)
    entries = (f"{utt} {audio_directory / utt}.wav\n" for utt in utts)
    (directory / "wav.scp").write_text("".join(entries))
    (directory / "utt2spk").write_text("".join(f"{utt} {utt[:2]}\n" for utt in utts))
    return directory


@pytest.fixture(scope="session")
def run_tiny_recipe(run_command):
    """Run the recipe with tests/tiny. `--nj 1` is fastest, as the pytest workers use every core."""

    def run_tiny_recipe(work_dir, *options, using=run_command, **kwargs):
        default_options = ["--conf-dir", ROOT / "tests/tiny", "--nj", 1, "--work-dir", work_dir]
        return using(ROOT / "run.sh", *default_options, *options, **kwargs)

    return run_tiny_recipe


@pytest.fixture(scope="session")
def work_dir(tmp_path_factory, run_tiny_recipe):
    """A completed, read-only work dir. The first worker to request it builds it, under a lock."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    root_directory = base_directory / "recipe"
    root_directory.mkdir(exist_ok=True)
    directory, stdout_path = root_directory / "my JOB's $work", root_directory / "stdout"
    with (root_directory / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stdout_path.exists():
            stdout_path.write_bytes(run_tiny_recipe(directory, "--nj", 2, fork=False).stdout)
    return directory


@pytest.fixture(scope="session")
def read_eer_table():
    """Read a work dir's EERs, by condition."""

    def read_eer_table(work_dir, name="eer.tsv"):
        return {row["condition"]: row for row in read_tsv(work_dir / "exp/results" / name)}

    return read_eer_table


@pytest.fixture
def write_conf_dir(tmp_path):
    """Write NAME.conf for each keyword argument NAME, and return the conf dir."""

    def write_conf_dir(**files):
        (tmp_path / "conf").mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / f"conf/{name}.conf").write_text(text.replace(" --", "\n--"))
        return tmp_path / "conf"

    return write_conf_dir


@pytest.fixture(scope="session")
def write_tiny_confs():
    """Copy tests/tiny, with overrides by file, to the conf dirs that `bwe run` reads."""

    def write_tiny_confs(directory, **files):
        files = {"bwe": ""} | files
        for conf_dir in (directory / "conf", directory / "conf/full", directory / "egs/demo/conf"):
            shutil.copytree(ROOT / "tests/tiny", conf_dir, dirs_exist_ok=True)
            for name, text in files.items():
                path = ROOT / f"tests/tiny/{name}.conf"
                args = (path.read_text() if path.exists() else "").split() + text.split()
                args_by_option = {arg.partition("=")[0]: arg for arg in args}
                (conf_dir / path.name).write_text("\n".join(args_by_option.values()))
        return directory

    return write_tiny_confs


@pytest.fixture(scope="session")
def how_to(run_command):
    """The code of docs/how-to.md, by the title of its section."""

    def read_code_blocks(title, language):
        section = (ROOT / "docs/how-to.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]
        return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)

    def run_section(title, directory, env=None, *, fork=True):
        """Run the script line by line, and fork each `bwe` command; or run it in one shell."""
        (script,) = read_code_blocks(title, "bash")
        if not fork:
            return run_command("bash", "-ec", script, cwd=directory, env=env).stdout.decode()
        with mock.patch.dict(os.environ, env or {}):
            return b"".join(run_line(line, directory) for line in script.splitlines()).decode()

    def run_line(line, cwd):
        if line.startswith("export "):
            name, value = line.removeprefix("export ").split("=")
            os.environ[name] = value
            return b""
        if not line.startswith("bwe "):
            return run_command("bash", "-ec", line, cwd=cwd).stdout
        args = run_command("bash", "-ec", rf"printf '%s\0' {line}", cwd=cwd).stdout.decode()
        return run_command(*args.split("\0")[:-1], cwd=cwd).stdout

    return SimpleNamespace(blocks=read_code_blocks, follow=run_section)


@pytest.fixture(scope="session")
def start_cluster(tmp_path_factory):
    """Run a one-node cluster, and yield its scheduler's name, or None if that is not installed."""

    @contextmanager
    def start_cluster(scheduler_name):
        search_path = f"{os.environ['PATH']}:/usr/sbin"
        if not shutil.which(SCHEDULER_DAEMONS[scheduler_name], path=search_path):
            yield None
            return
        script, pipe = ROOT / f"tests/{scheduler_name}.sh", subprocess.PIPE
        with pytest.MonkeyPatch.context() as patch:
            command = [script, tmp_path_factory.mktemp(scheduler_name)]
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
                variables = process.stdout.readline().split()
                assert variables, "the cluster did not start"
                for variable in variables:
                    patch.setenv(*variable.split("="))
                yield scheduler_name

    return start_cluster


@pytest.fixture(scope="session")
def call_factory(tmp_path_factory, write_onnx):
    """Generated calls, and an untrained model that discriminates their speakers.

    A speaker is a random equaliser on demo speech, and the embedding is the whitened mean spectrum.
    Random features add the isotropic noise that real embeddings have.
    """
    directory = tmp_path_factory.mktemp("call_models")

    @cache
    def synthesise_speech(speaker, take, seconds=4, rate=8000):
        samples = synthesise_clip(2, 0, 1000 * speaker + take, seconds).resample(rate).samples
        gains_db = np.random.default_rng([7, speaker]).normal(0, 4, 129)
        frequencies = np.fft.rfftfreq(len(samples), 1 / rate)
        gains = 10 ** (np.interp(frequencies, np.linspace(0, 8000, 129), gains_db) / 20)
        filtered = np.fft.irfft(np.fft.rfft(samples) * gains, len(samples))
        return np.float32(0.05 * filtered / filtered.std())

    def build_call(speakers, take=0, turn_count=2, seconds=4):
        """Return samples shaped (frames, speakers), and each turn as (speaker, start, end)."""
        order = list(enumerate(speakers)) * turn_count
        shape = len(order) * (seconds + 1) * 8000, len(speakers)
        samples, turns = np.float32(np.random.default_rng(take).normal(0, 3e-5, shape)), []
        for index, (audio_channel, speaker) in enumerate(order):
            start = index * (seconds + 1)
            speech = synthesise_speech(speaker, 10 * take + index, seconds)
            samples[start * 8000 :][: len(speech), audio_channel] += speech
            turns.append((speaker, start, start + seconds))
        return samples, turns

    def write_call(path, speakers, take=0, *, stereo=False, **options):
        samples = build_call(speakers, take, **options)[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, samples if stereo else samples.sum(axis=1), 8000)
        return path

    front_end = FrontEnd(
        Fbank(num_mel_bins=80, dither=0), EnergyVad(), Normaliser(subtract="first")
    )
    windows = (Audio(synthesise_speech(n % 5, 100 + n, 1.5), 8000) for n in range(300))
    spectra = np.array(
        [front_end.normaliser(front_end.features(w))[:, 1:].mean(0) for w in windows]
    )
    residuals = (spectra.reshape(60, 5, 80) - spectra.reshape(60, 5, 80).mean(0)).reshape(300, 80)
    variances, axes = np.linalg.eigh(np.cov(residuals[:, :56].T))
    whitening = (np.eye(80, 56) @ axes / np.sqrt(variances))[:, :-1]  # The last axis is the level.
    whitening[:56] -= whitening[:56].mean(axis=0)
    rng = np.random.default_rng(0)
    projection = whitening @ rng.normal(size=(55, 192)) / np.sqrt(192)
    frequencies = np.float32(rng.normal(size=(80, 192)))

    def write_model(name, seed=0, metadata=None):
        text = """(float[B, T, 80] feats) => (float[B, 192] embs) {
            spectrum = ReduceMean<axes = [1], keepdims = 0>(feats)
            centred = Sub(spectrum, mean)
            speaker = MatMul(centred, weights)
            phases = MatMul(feats, frequencies)
            waves = Cos(phases)
            noise = ReduceMean<axes = [1], keepdims = 0>(waves)
            gain = Constant<value_float = 25.0>()
            scaled = Mul(noise, gain)
            embs = Add(speaker, scaled)
        }"""
        weights = projection * (1 + 0.3 * seed * np.random.default_rng(seed).normal(size=192))
        front_end_json = json.dumps(front_end.to_json() | {"synthetic": True})
        metadata = {"bwe_front_end": front_end_json} | (metadata or {})
        arrays = {
            "weights": np.float32(weights),
            "mean": spectra.mean(0),
            "frequencies": frequencies,
        }
        return write_onnx(directory / f"{name}.onnx", text, metadata, **arrays)

    teacher = write_model("teacher")
    return SimpleNamespace(
        synthesise_speech=synthesise_speech,
        build_call=build_call,
        write_call=write_call,
        teacher=teacher,
        student=write_model("pupil", 1, {"bwe_embedding_space": load_model(teacher).space}),
        other_model=write_model("other", 2),
    )
