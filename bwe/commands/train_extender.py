"""Train a learned extender on a directory or data dir of wideband speech."""

from collections.abc import Sequence
from pathlib import Path

from bwe.augment import NoiseCorpus
from bwe.errors import BweError
from bwe.extend.cvae.settings import CvaeSettings
from bwe.extend.examples import PairSampler
from bwe.extend.neural.settings import NeuralSettings
from bwe.models.locate import find_model_file
from bwe.pipe.clips import convert_clips_to_audio, load_clips
from bwe.util.files import compute_digest, compute_file_digest
from bwe.util.options import to_args
from bwe.util.progress import Progress, ignore_progress


def train_extender(
    source: Path | str,
    out: Path | str,
    settings: NeuralSettings | CvaeSettings,
    *,
    systems: Sequence[Path | str] = (),
    sounds: Path | str | None = None,
    dev: Path | str | None = None,
    start_from: Path | str | None = None,
    audio_channel: int = 0,
    progress: Progress = ignore_progress,
) -> None:
    """Train the extender that the type of `settings` selects, and write its model file to `out`.

    `sounds` is a directory with any of noise/, music/, babble/ and rirs/. `dev` is lossless speech
    for calibrating the high-band level. For `neural`, `systems` are the work dirs or models whose
    extractors compute the embedding loss, and repeating the call resumes an interrupted run.
    """
    source, out = Path(source), Path(out)
    start_from = Path(start_from) if start_from else None
    if out.exists():
        raise BweError(f"{out}: exists already; delete it, or choose another name")
    out.parent.mkdir(parents=True, exist_ok=True)
    noises = NoiseCorpus.from_directory(Path(sounds)) if sounds else NoiseCorpus({})
    if sounds and not noises.distortions:
        raise BweError(
            f"{sounds}: has no audio in noise/, music/, babble/ or rirs/; check the path"
        )
    dev_samples = load_clips(Path(dev), 300, audio_channel=audio_channel) if dev else []
    dev_clips = convert_clips_to_audio(dev_samples)

    if isinstance(settings, CvaeSettings):
        from bwe.extend.cvae.train import TrainingFrames, train_reducer, train_regression

        if systems or start_from:
            raise BweError("--system and --start-from are for --method neural; omit them")
        clips = load_clips(source, settings.chunks, progress, audio_channel)
        frames = TrainingFrames(PairSampler(clips, noises, settings.telephone_share), settings)
        encoder = train_reducer(frames, settings, progress)
        train_regression(frames, encoder, settings, dev_clips).save(out)
        return

    from bwe.extend.neural.network import load_network
    from bwe.extend.neural.train import calibrate_bin_gains, train_neural
    from bwe.models.losses import FrozenExtractors

    extractors = FrozenExtractors(list(map(Path, systems))) if systems else None
    start_network = load_network(start_from) if start_from else None
    clips = load_clips(source, None, progress, audio_channel)
    metadata = {
        "settings": to_args(settings),
        "extractors": [compute_file_digest(find_model_file(system)) for system in systems],
        "start": start_from and compute_file_digest(start_from),
        "clips": len(clips),
    }
    fingerprint = compute_digest([metadata, [len(clip) for clip in clips], noises.files])
    checkpoint_path = out.with_name(f".{out.name}.{fingerprint}.checkpoint")
    sampler = PairSampler(clips, noises, settings.telephone_share)
    network = train_neural(sampler, extractors, settings, start_network, checkpoint_path, progress)
    if dev_clips:
        calibrate_bin_gains(network, dev_clips)
    network.save(out, metadata)
    checkpoint_path.unlink(missing_ok=True)
