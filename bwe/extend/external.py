"""User-defined extenders: a shell command, an ONNX file or a Python class."""

import os
import re
import runpy
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from bwe.audio import NARROWBAND_RATE, WIDEBAND_RATE, Audio, decode_audio, encode_audio, read_audio
from bwe.audio.alignment import MAX_DELAY_SECONDS, estimate_delay, remove_delay
from bwe.audio.audio_channels import select_audio_channel
from bwe.audio.signal import fit_length
from bwe.errors import BweError, add_error_context, format_last_line
from bwe.extend.base import Extender
from bwe.extend.dependencies import list_class_files, list_command_files
from bwe.graphs.runtime import OnnxGraph, list_weight_files
from bwe.util.files import compute_digest, compute_file_digest
from bwe.util.options import Options, format_option_name

FORMS = ("command", "onnx", "class")
_OPTION_PATTERN = re.compile(rf"([a-z][a-z0-9_]*)_({'|'.join(FORMS)})")
_RESERVED_METHODS = ("org", "down")
_DELAY_SEARCH_SECONDS = 1
_RUNNING_ENV_VAR = "BWE_RUNNING_EXTENDER"


@dataclass(frozen=True)
class External(Extender):
    """`target` is the command, the file or the class. Its paths are relative to `folder`."""

    form: str = "command"
    target: str = ""
    folder: str = "."
    checksum: str = ""
    """The digest of the referenced files at parse time, so that an edit invalidates the cache."""

    def list_referenced_paths(self) -> list[Path]:
        """Return the ONNX model's files, or the input files that the command or class refers to."""
        if self.form == "onnx":
            model_path = Path(self.folder, self.target)
            return [model_path, *list_weight_files(model_path)]
        list_files = list_command_files if self.form == "command" else list_class_files
        return list_files(self.target, Path(self.folder))

    def extend_samples(self, narrowband: np.ndarray, upsampled: np.ndarray) -> np.ndarray:
        """Run the extender, validate its output's rate and duration, and compensate its delay."""
        input_audio = Audio(narrowband, NARROWBAND_RATE)
        with add_error_context(f"the extender `{self.target}`"):
            output_audio = self._transform(input_audio)
            if output_audio.rate <= NARROWBAND_RATE:
                raise BweError(
                    f"returns audio at {output_audio.rate} Hz; make it write 16000 Hz or more"
                )
            input_seconds = input_audio.duration_seconds
            output_seconds = output_audio.duration_seconds
            if abs(output_seconds - input_seconds) > MAX_DELAY_SECONDS:
                raise BweError(
                    f"returns {output_seconds:.2f} s for {input_seconds:.2f} s of input; "
                    "make it keep the length"
                )
            reference = Audio(upsampled, WIDEBAND_RATE)
            lag = estimate_delay(reference, output_audio, _DELAY_SEARCH_SECONDS)
            if abs(lag) > MAX_DELAY_SECONDS * WIDEBAND_RATE:
                raise BweError(
                    f"shifts the audio by {lag / WIDEBAND_RATE:+.2f} s; "
                    f"make it keep the timing to within {MAX_DELAY_SECONDS} s"
                )
        samples = output_audio.resample(WIDEBAND_RATE).samples
        samples = fit_length(samples, len(upsampled) + max(lag, 0))
        return remove_delay(samples, lag)[: len(upsampled)]

    @cached_property
    def _transform(self) -> Callable[[Audio], Audio]:
        if self.form == "command":
            return self._run_command
        if self.form == "onnx":
            return _load_onnx_extender(Path(self.folder, self.target))
        return _load_python_extender(self.target, Path(self.folder))

    def _run_command(self, audio: Audio) -> Audio:
        """`{in}` and `{out}` are placeholders for WAV files. The defaults are stdin and stdout."""
        if os.environ.get(_RUNNING_ENV_VAR) == self.target:  # A nested `bwe extend` read this conf.
            raise BweError("calls itself; pass --method to the `bwe extend` in the command")
        with tempfile.TemporaryDirectory() as temp_directory:
            input_path = Path(temp_directory, "in.wav")
            output_path = Path(temp_directory, "out.wav")
            input_path.write_bytes(encode_audio(audio))
            script = self.target.replace("{in}", shlex.quote(str(input_path)))
            script = script.replace("{out}", shlex.quote(str(output_path)))
            with input_path.open("rb") as stdin:
                process = subprocess.run(
                    ["bash", "-o", "pipefail", "-c", script],
                    stdin=stdin,
                    capture_output=True,
                    cwd=self.folder,
                    env=os.environ | {_RUNNING_ENV_VAR: self.target},
                    check=False,
                )
            if process.returncode:
                raise BweError(
                    f"failed with status {process.returncode}{format_last_line(process.stderr)}; "
                    "run it in a shell to debug it"
                )
            if "{out}" in self.target:
                return read_audio(output_path)
            audio_channels = decode_audio(process.stdout, "its output", is_piped=True)
            return select_audio_channel(audio_channels, "its output")


def _convert_output_to_audio(output: object, input_audio: Audio) -> Audio:
    """Infer the rate of the array `output`: the one at which it best matches the input duration."""
    samples = np.asarray(output).squeeze()
    rates = (NARROWBAND_RATE, WIDEBAND_RATE, 24000, 32000, 44100, 48000)
    rate = min(rates, key=lambda rate: abs(rate * input_audio.duration_seconds - samples.size))
    return Audio.from_array(samples, rate)


def _load_onnx_extender(path: Path) -> Callable[[Audio], Audio]:
    """A graph that preserves the sample count gets 16 kHz input; any other gets 8 kHz."""
    graph = OnnxGraph(path)
    if len(graph.inputs) != 1 or len(graph.output_names) != 1:
        raise BweError("must have one input and one output, both waveforms; export it again")
    (graph_input,) = graph.inputs
    shape = [1] * len(graph_input.shape)
    shape[1 if graph_input.shape[1:] == (None, 1) else -1] = -1

    def run_graph(samples: np.ndarray) -> np.ndarray:
        return graph.run(graph.output_names, {graph_input.name: samples.reshape(shape)})[0]

    preserves_length = run_graph(np.zeros(WIDEBAND_RATE, np.float32)).size < 1.5 * WIDEBAND_RATE
    rate = WIDEBAND_RATE if preserves_length else NARROWBAND_RATE
    return lambda audio: _convert_output_to_audio(run_graph(audio.resample(rate).samples), audio)


def _load_python_extender(target: str, directory: Path) -> Callable[[Audio], Audio]:
    """An instance of the class is an `Extender`, or a callable from 8 kHz to wideband samples."""
    module, _, class_name = target.rpartition(":")
    try:
        if module.endswith(".py"):
            instance = runpy.run_path(str(directory / module))[class_name]()
        else:
            instance = resolve_name(target)()
    except Exception as error:  # The user's code may raise anything.
        raise BweError(
            f"cannot be loaded ({error!r}); write it as FILE.py:CLASS or MODULE:CLASS"
        ) from None
    if isinstance(instance, Extender):
        return instance
    return lambda audio: _convert_output_to_audio(instance(audio.samples.copy()), audio)


def pop_external_extenders(
    options: Options, built_in_methods: Collection[str]
) -> dict[str, External]:
    """Remove options such as --mine-command from `options`, and return their extenders."""
    extenders: dict[str, External] = {}
    for name, option in list(options.items()):
        if not (match := _OPTION_PATTERN.fullmatch(name)):
            continue
        method, form = match.groups()
        if method in (*built_in_methods, *_RESERVED_METHODS, *extenders):
            raise BweError(
                f"{option.location}: {format_option_name(name)} defines {method}, "
                "which exists already; give your method another name"
            )
        text = options.pop(name).text
        target = text if form == "command" else str(Path(text).expanduser())
        external = External(form, target, str(Path.cwd()))
        with add_error_context(option.location):
            digests = list(map(compute_file_digest, external.list_referenced_paths()))
        extenders[method] = replace(external, checksum=compute_digest(digests))
    return extenders
