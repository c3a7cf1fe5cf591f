"""Run a pretrained model in its reference runtime, one clip at a time on one thread.

Usage: python benchmarks/makers.py onnxruntime|sherpa-onnx MODEL.onnx DIRECTORY OUT.npy
"""

import sys
from pathlib import Path

import numpy as np
import soundfile

FRONT_ENDS = {"feats": ("hamming", 32768), "feature": ("povey", 1)}
"""Window type and sample scale factor, keyed by the name of the model's input."""


class OnnxRuntimeExtractor:
    """Runs the model in ONNX Runtime, on features from kaldi-native-fbank."""

    def __init__(self, model: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(model, options)
        self._input_name = self._session.get_inputs()[0].name

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        import kaldi_native_fbank as knf

        settings, (window, scale) = knf.FbankOptions(), FRONT_ENDS[self._input_name]
        settings.frame_opts.dither, settings.frame_opts.window_type = 0, window
        settings.mel_opts.num_bins = 80
        fbank = knf.OnlineFbank(settings)
        fbank.accept_waveform(16000, (samples * scale).tolist())
        fbank.input_finished()
        features = np.array([fbank.get_frame(n) for n in range(fbank.num_frames_ready)])
        feed = {self._input_name: (features - features.mean(0))[None]}
        return self._session.run(None, feed)[0][0]


class SherpaOnnxExtractor:
    """Runs the model in sherpa-onnx, whose metadata the model file must contain."""

    def __init__(self, model: Path) -> None:
        import sherpa_onnx

        config = sherpa_onnx.SpeakerEmbeddingExtractorConfig(model=str(model), num_threads=1)
        self._extractor = sherpa_onnx.SpeakerEmbeddingExtractor(config)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        stream = self._extractor.create_stream()
        stream.accept_waveform(16000, samples)
        stream.input_finished()
        return np.array(self._extractor.compute(stream))


if __name__ == "__main__":
    runtime, model, directory, output_path = sys.argv[1:]
    extractor_class = SherpaOnnxExtractor if runtime == "sherpa-onnx" else OnnxRuntimeExtractor
    clips = (soundfile.read(path, dtype="float32")[0] for path in sorted(Path(directory).iterdir()))
    np.save(output_path, list(map(extractor_class(Path(model)), clips)))
