"""Generate the benchmarks' inputs from a corpus laid out as <speaker>/<session>/<clip>."""

import shutil
from itertools import count, cycle
from pathlib import Path

import numpy as np
from timing import ROOT, measure_script

from bwe.audio import Audio, list_audio_paths, read_audio, write_audio
from bwe.data import DataDir, write_table
from bwe.data.ark import ArkWriter
from bwe.data.trials import Trials

TRAIN_SCRIPT = """
import sys
from dataclasses import replace
from pathlib import Path
from bwe.embed.training.chunks import ChunkSampler
from bwe.embed.frame_extractor import FrontEnd
from bwe.embed.formats.kaldi_model import write_kaldi_model
from bwe.embed.training.network import train_network
from bwe.embed.networks.xvector import XVector
from bwe.recipe.plan.settings import Conf
from bwe.training.loop import to_arrays
steps, stride, output_directory = sys.argv[1:]
conf = Conf.read([Path("conf"), Path("conf/full")])
settings = replace(conf.tdnn, epochs=1e-9, min_steps=int(steps), frame_stride=int(stride),
                   min_chunk=300, max_chunk=300, min_clips=1)
sampler = ChunkSampler(Path("feats"), conf.normalise, settings)
network = train_network("tdnn", sampler, 30, settings)
front_end = FrontEnd(conf.mfcc, conf.vad, conf.normalise)
write_kaldi_model(Path(output_directory), front_end, XVector.from_state(to_arrays(network)))
"""
FEATURES_COMMAND = "bwe features --mfcc-config conf/mfcc.conf --vad-config conf/vad.conf"


def write_data_dir(directory: Path, wav: dict[str, str]) -> None:
    """Write a data dir in which an utterance's speaker is its id up to the first '-'."""
    utt2spk = {utt: utt.partition("-")[0] for utt in wav}
    DataDir({"wav.scp": wav, "utt2spk": utt2spk, "utt2clean": {u: u for u in wav}}).write(directory)


def write_recordings(corpus: Path, temp_directory: Path, hours: float, seed: int) -> None:
    """Concatenate each eval/ session's clips into recordings of 2 to 40 s, as WAV and as FLAC."""
    sessions: dict[Path, list[Path]] = {}
    for path in list_audio_paths(corpus / "eval"):
        sessions.setdefault(path.parent, []).append(path)
    rng, total_seconds, names = np.random.default_rng(seed), 0.0, {}
    for index, session in zip(count(), cycle(sessions)):
        if total_seconds >= hours * 3600:
            break
        sample_count, segments = int(16000 * 2 * 20 ** rng.random()), list[np.ndarray]()
        while sum(map(len, segments)) < sample_count:
            path = sessions[session][rng.choice(len(sessions[session]))]
            segments.append(read_audio(path).resample(16000).samples)
        name = f"{session.parent.name}/{session.name}/{index:05}"
        for directory, suffix in (("corpus/eval", "wav"), ("flacs", "flac")):
            audio = Audio(np.concatenate(segments)[:sample_count], 16000)
            write_audio(temp_directory / directory / f"{name}.{suffix}", audio)
        names[name.replace("/", "-")] = name
        total_seconds += sample_count / 16000
    write_data_dir(temp_directory / "wav", {u: f"corpus/eval/{n}.wav" for u, n in names.items()})
    write_data_dir(temp_directory / "flac", {u: f"flacs/{n}.flac" for u, n in names.items()})
    # The recipe requires a dev set, and this is the smallest valid one.
    for speaker_directory in sorted((corpus / "dev").glob("*/"))[:2]:
        for path in list_audio_paths(speaker_directory)[:2]:
            name = f"{speaker_directory.name}/{path.stem}.wav"
            write_audio(temp_directory / "corpus/dev" / name, read_audio(path))
    for noise_type in ("noise", "music", "rirs"):
        for index, path in enumerate(list_audio_paths(corpus / noise_type)):
            audio = read_audio(path).resample(16000)
            write_audio(temp_directory / noise_type / f"{index}.wav", audio)


def train_model(temp_directory: Path) -> None:
    """Train the 512-wide network for a few steps, and a back end on it, as a Kaldi model."""
    shutil.copytree(ROOT / "conf", temp_directory / "conf")
    measure_script(
        f'{FEATURES_COMMAND} wav feats; python -c "$TRAIN" 10 3 model\n'
        "bwe embed --system model wav first\n"
        "bwe train-backend --config conf/full/backend.conf first wav/utt2spk model",
        temp_directory,
        TRAIN=TRAIN_SCRIPT,
    )


def write_embeddings(
    directory: Path, speaker_count: int, clips_per_speaker: int, seed: int
) -> None:
    """Write 512-dimensional embeddings sampled from a two-covariance model, and their data dir."""
    rng, model_rng = np.random.default_rng(seed), np.random.default_rng(0)
    mixing_matrix = (np.eye(512) + model_rng.normal(0, 0.02, (512, 512))).astype(np.float32)
    speaker_std = np.geomspace(0.9, 0.03, 512, dtype=np.float32)
    directory.mkdir(parents=True)
    with (directory / "xvector.ark").open("wb") as file:
        writer = ArkWriter(file, directory / "xvector.ark")
        for speaker_index in range(speaker_count):
            latents = rng.standard_normal((clips_per_speaker, 512), np.float32)
            latents += speaker_std * rng.standard_normal(512, np.float32)
            for clip_index, embedding in enumerate(latents @ mixing_matrix + 1):
                writer.write(f"id{speaker_index:05}-video{clip_index:06}-00001", embedding)
    write_table(directory / "xvector.scp", writer.index)
    write_data_dir(directory, dict.fromkeys(writer.index, "none"))


def write_trials(directory: Path, trial_count: int, seed: int) -> None:
    """Write embeddings and a full grid of trials: 600 by 1,200 for 720,000, as in SITW."""
    speaker_count = round((trial_count / 8) ** 0.5)
    write_embeddings(directory, speaker_count, 6, seed)
    utts = sorted(DataDir.read(directory).utt2spk)
    rows = np.arange(len(utts))
    sides = np.stack(np.meshgrid(rows[rows % 6 < 2], rows[rows % 6 >= 2], indexing="ij"))
    sides = sides.reshape(2, -1).astype(np.int32)
    Trials(utts, sides, sides[0] // 6 == sides[1] // 6).write(directory / "trials")
