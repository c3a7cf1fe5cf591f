"""Front-end settings of an ONNX extractor, from its conf file, metadata or input name."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bwe.errors import BweError, add_error_context
from bwe.features import Fbank
from bwe.graphs.runtime import InputSpec, OnnxGraph
from bwe.util.options import (
    Option,
    Options,
    build_settings,
    read_options,
    require_choice,
    validate_option,
)

STD_EPSILON = 1e-5  # Added to the standard deviation by "mean-variance", as in NeMo.
FRONT_ENDS: dict[str, dict[str, str]] = {
    "wespeaker": {"window_type": "hamming", "sample_scale": "32768"},
    "3d-speaker": {},
    "nemo": {"window_type": "hanning", "low_freq": "0", "normalise": "mean-variance"},
    "waveform": {"normalise": "none"},
}
"""Each front end's overrides of the `OnnxSettings` defaults."""
_FRONT_END_BY_INPUT_NAME = {"feats": "wespeaker", "feature": "3d-speaker", "audio_signal": "nemo"}
_EMBEDDING_OUTPUT_NAMES = ("embs", "embedding", "embeddings")
_CLASSIFIER_OUTPUT_KEYWORDS = ("logit", "prob", "score")
_OPTION_BY_METADATA_KEY = {
    "sample_rate": "sample_frequency",
    "feat_dim": "num_mel_bins",
    "window_size_ms": "frame_length",
    "window_stride_ms": "frame_shift",
    "window_type": "window_type",
    "normalize_samples": "sample_scale",
    "feature_normalize_type": "normalise",
}
"""Maps sherpa-onnx metadata keys to `OnnxSettings` fields."""
_METADATA_VALUE_ALIASES = {
    "window_type": {"hann": "hanning"},
    "normalize_samples": {"0": "32768"},
    "feature_normalize_type": {"global-mean": "mean", "per_feature": "mean-variance"},
}


@dataclass(frozen=True)
class OnnxSettings:
    """The options of an ONNX model's conf file, documented in docs/models.md."""

    front_end: str
    output: str
    sample_frequency: int = 16000
    sample_scale: float = 1
    num_mel_bins: int = 80
    frame_length: float = 25
    frame_shift: float = 10
    window_type: str = "povey"
    low_freq: float = 20
    high_freq: float = 0
    snip_edges: bool = True
    preemphasis_coefficient: float = 0.97
    normalise: str = "mean"
    all_frames: bool = False

    def __post_init__(self) -> None:
        require_choice("--normalise", self.normalise, ("mean", "mean-variance", "none"))
        validate_option(
            self.sample_scale > 0, "sample_scale", "1 for samples in ±1, or 32768 for 16 bits"
        )
        assert self.fbank  # `Fbank` validates the remaining options.

    @cached_property
    def fbank(self) -> Fbank:
        return Fbank(
            sample_frequency=self.sample_frequency,
            num_mel_bins=self.num_mel_bins,
            frame_length=self.frame_length,
            frame_shift=self.frame_shift,
            window_type=self.window_type,
            low_freq=self.low_freq,
            high_freq=self.high_freq,
            snip_edges=self.snip_edges,
            preemphasis_coefficient=self.preemphasis_coefficient,
            dither=0,
        )

    def describe(self) -> str:
        parts = [f"{self.sample_frequency} Hz", f"samples in ±{self.sample_scale:g}"]
        if self.front_end != "waveform":
            parts += [f"{self.num_mel_bins} filterbanks", f"a {self.window_type} window"]
        if self.normalise != "none":
            parts.append(f"{self.normalise} normalisation")
        return f"the {self.front_end} front end ({', '.join(parts)}) and the output {self.output!r}"


def get_conf_path(model_path: Path) -> Path:
    return model_path.with_suffix(".conf")


def find_signal_and_length_inputs(graph: OnnxGraph) -> tuple[InputSpec, InputSpec | None]:
    """Return the waveform or feature input of `graph`, and its length input or None."""
    inputs = sorted(graph.inputs, key=lambda spec: "len" in spec.name.lower())
    signal_input, other_inputs = inputs[0] if inputs else None, inputs[1:]
    has_length_input = (
        len(other_inputs) == 1
        and len(other_inputs[0].shape) <= 1
        and "len" in other_inputs[0].name.lower()
    )
    if (
        not signal_input
        or not signal_input.dtype
        or len(signal_input.shape) > 3
        or (other_inputs and not has_length_input)
    ):
        raise BweError(
            f"{graph.path}: takes {', '.join(map(str, graph.inputs))}; export it with one input "
            "of features or samples, and optionally a `length` input"
        )
    if all(signal_input.shape[1:] or signal_input.shape):
        raise BweError(
            f"{graph.path}: takes {signal_input}, which has a fixed length; "
            "export it with a dynamic time axis"
        )
    return signal_input, other_inputs[0] if other_inputs else None


def read_settings(graph: OnnxGraph, configured_options: Options) -> OnnxSettings:
    """Resolve the settings: `configured_options`, then the metadata, then front-end defaults."""
    signal_input, _ = find_signal_and_length_inputs(graph)
    front_end = configured_options.get("front_end") or Option(
        _infer_front_end(graph, signal_input), str(graph.path)
    )
    front_end = front_end._replace(text=front_end.text.lower())  # Accept "WeSpeaker" too.
    with add_error_context(front_end.location):
        require_choice("--front-end", front_end.text, FRONT_ENDS)
    output = configured_options.get("output") or Option(_infer_output_name(graph), str(graph.path))
    with add_error_context(output.location):
        require_choice("--output", output.text, graph.output_names)
    defaults = dict(FRONT_ENDS[front_end.text])
    bin_count = next((size for size in signal_input.shape[1:] if size and size > 1), None)
    if bin_count:
        defaults["num_mel_bins"] = str(bin_count)
    options = {name: Option(value, str(graph.path)) for name, value in defaults.items()}
    options |= _read_metadata_options(graph) | configured_options
    settings = build_settings(OnnxSettings, options | {"front_end": front_end, "output": output})
    is_waveform = settings.front_end == "waveform"
    has_matching_bins = bin_count in (None, settings.num_mel_bins)
    if not has_matching_bins or is_waveform != _is_waveform_input(signal_input):
        raise BweError(
            f"{graph.path}: takes {signal_input}, which does not match {settings.describe()}; "
            f"correct {get_conf_path(graph.path)}"
        )
    return settings


def read_conf_options(model_path: Path) -> Options:
    """Return the options of the model's conf file, if it has one. Reject a misnamed conf file."""
    if (conf_path := get_conf_path(model_path)).exists():
        return read_options(conf_path)
    for name in (f"{model_path.name}.conf", f"{conf_path.name}.txt"):
        if (misnamed_path := model_path.with_name(name)).exists():
            raise BweError(f"{misnamed_path}: is not read; rename it to {conf_path.name}")
    return {}


def _is_waveform_input(signal_input: InputSpec) -> bool:
    return len(signal_input.shape) < 3 or 1 in signal_input.shape[1:]


def _infer_front_end(graph: OnnxGraph, signal_input: InputSpec) -> str:
    if _is_waveform_input(signal_input):
        return "waveform"
    if (framework := graph.metadata.get("framework", "").lower()) in FRONT_ENDS:
        return framework
    if signal_input.name in _FRONT_END_BY_INPUT_NAME and not framework:
        return _FRONT_END_BY_INPUT_NAME[signal_input.name]
    raise BweError(
        f"{graph.path}: neither its metadata nor its input {signal_input} identifies the front "
        f"end; set --front-end=wespeaker, 3d-speaker or nemo in {get_conf_path(graph.path)}"
    )


def _infer_output_name(graph: OnnxGraph) -> str:
    embedding_outputs = [name for name in graph.output_names if name in _EMBEDDING_OUTPUT_NAMES]
    if len(embedding_outputs) == 1:
        return embedding_outputs[0]
    first_output, *other_outputs = graph.output_names
    is_classifier = any(keyword in first_output.lower() for keyword in _CLASSIFIER_OUTPUT_KEYWORDS)
    if not (other_outputs or is_classifier):
        return first_output
    raise BweError(
        f"{graph.path}: cannot identify the embedding among the outputs "
        f"{', '.join(graph.output_names)}; set --output=NAME in {get_conf_path(graph.path)}"
    )


def _read_metadata_options(graph: OnnxGraph) -> Options:
    metadata = {key: text for key in _OPTION_BY_METADATA_KEY if (text := graph.metadata.get(key))}
    return {
        _OPTION_BY_METADATA_KEY[key]: Option(
            _METADATA_VALUE_ALIASES.get(key, {}).get(text, text),
            f"{graph.path}: metadata key {key}",
        )
        for key, text in metadata.items()
    }
