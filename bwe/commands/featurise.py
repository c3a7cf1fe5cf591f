"""Compute MFCCs and VAD decisions, and write them as Kaldi archives."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bwe.audio import Audio
from bwe.data import DataDir
from bwe.data.ark import ArkWriter
from bwe.data.datadir import back_up_files
from bwe.errors import add_error_context
from bwe.features import EnergyVad, Mfcc
from bwe.pipe.data_dirs import apply_audio_channel, load_utterances
from bwe.util.files import require_not_input, write_atomically
from bwe.util.progress import Progress, ignore_progress


class FeatureWriter:
    """Writes `feats<suffix>.ark` and `vad<suffix>.ark` in `directory`.

    The scp entries point into `final_directory`, to which the caller later moves the archives.
    The files are committed when `stack` closes without an exception.
    """

    def __init__(
        self,
        stack: ExitStack,
        directory: Path,
        final_directory: Path,
        suffix: str,
        mfcc: Mfcc,
        vad: EnergyVad,
        *,
        compress: bool = False,
    ) -> None:
        self._mfcc, self._vad, self._compress = mfcc, vad, compress

        def open_writer(name: str) -> ArkWriter:
            temp_path = stack.enter_context(write_atomically(directory / name))
            return ArkWriter(stack.enter_context(temp_path.open("wb")), final_directory / name)

        self._feature_writer = open_writer(f"feats{suffix}.ark")
        self._vad_writer = open_writer(f"vad{suffix}.ark")
        self._frame_counts: dict[str, str] = {}

    def write(self, utt: str, audio: Audio) -> None:
        features = self._mfcc(audio)
        self._feature_writer.write(utt, features, compress=self._compress)
        self._vad_writer.write(utt, self._vad(features).astype(np.float32))
        self._frame_counts[utt] = str(len(features))

    @property
    def tables(self) -> dict[str, dict[str, str]]:
        return {
            "feats.scp": self._feature_writer.index,
            "vad.scp": self._vad_writer.index,
            "utt2num_frames": self._frame_counts,
        }


def write_features(
    source: Path | str,
    out: Path | str,
    mfcc: Mfcc,
    vad: EnergyVad,
    progress: Progress = ignore_progress,
    audio_channel: int = 0,
) -> None:
    """Copy the data dir `source` to `out`, adding feats.scp, vad.scp and utt2num_frames."""
    source, out = Path(source), Path(out)
    require_not_input(out, [source])
    data = apply_audio_channel(DataDir.read(source), audio_channel)
    with ExitStack() as stack, add_error_context(source / "wav.scp"):
        writer = FeatureWriter(stack, out, out, "", mfcc, vad)
        for utt, audio in load_utterances(data, progress):
            writer.write(utt, audio)
        back_up_files(out, ("feats.scp", "vad.scp", "feats.ark", "vad.ark"))
    DataDir(data.tables | writer.tables).write(out)
