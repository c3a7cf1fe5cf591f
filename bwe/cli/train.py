"""`bwe train-extender` and `export-extender`."""

from pathlib import Path

import click

from bwe.cli.common import audio_channel_option, build_field_options, select_specified_options
from bwe.errors import BweError
from bwe.extend.cvae.settings import REDUCERS, CvaeSettings
from bwe.extend.neural import Neural, NeuralHigh
from bwe.extend.neural.settings import NeuralSettings
from bwe.training.lock import lock_output
from bwe.util.files import require_not_input, write_atomically
from bwe.util.options import build_settings
from bwe.util.progress import open_progress_bar

_SETTINGS_CLASSES: dict[str, type] = {"neural": NeuralSettings, "cvae": CvaeSettings}
_SETTING_HELP = {
    "width": "Network width in hidden units; --start-from keeps its model's width.",
    "steps": "Number of training steps.",
    "batch_size": "Number of chunks per step.",
    "seconds": "Chunk duration in seconds.",
    "learning_rate": "Learning rate of the optimiser.",
    "weight_decay": "Weight decay of the optimiser.",
    "filterbank_weight": "Weight of the log filterbank loss.",
    "steadiness_weight": "Weight of the penalty on the high band's spectral variance.",
    "embedding_weight": "Weight of the embedding cosine loss; requires --system.",
    "hidden_weight": "Weight of the loss on the extractor's last frame layer; requires --system.",
    "telephone_share": "Fraction of chunks passed through a simulated telephone channel, 0 to 1.",
    "neighbours": "Number of adjacent chunks that share one target embedding.",
    "start_share": "Fraction of the --start-from weights in the final weight average, 0 to 1.",
    "seed": "Random seed.",
    "reducer": f"Dimensionality reduction of the input: {', '.join(REDUCERS)}.",
    "mvn": "Whether to normalise the reduced input's mean and variance per clip: true or false.",
    "dim": "Dimension of the reduced input.",
    "hidden": "Number of units in each hidden layer of the encoder and decoder.",
    "reconstruction_weight": "Weight of the CVAE's mean squared error, relative to its KL term.",
    "chunks": "Number of 3 s chunks sampled from the training clips.",
    "components": "Number of components of the full-covariance GMM.",
}


@click.command()
@click.option(
    "--method",
    type=click.Choice(list(_SETTINGS_CLASSES)),
    default="neural",
    show_default=True,
    help="Extender to train.",
)
@click.option(
    "--system",
    "systems",
    type=Path,
    multiple=True,
    help="Work dir or speaker model whose embeddings the extended audio should preserve; for "
    "neural only. May be repeated. [default: no embedding or hidden-layer loss]",
)
@click.option(
    "--start-from",
    metavar="FILE",
    help="Model to fine-tune: a file, `shipped` or `neural_high`; for neural only. "
    "[default: train from scratch]",
)
@click.option(
    "--sounds",
    "noise_directory",
    type=Path,
    help="Directory of augmentation audio, with any of noise/, music/, babble/ and rirs/. "
    "[default: none]",
)
@click.option(
    "--dev",
    type=Path,
    help="Lossless wideband speech to calibrate the high-band level on, if DATA is compressed. "
    "[default: none]",
)
@audio_channel_option
@build_field_options(_SETTINGS_CLASSES, _SETTING_HELP)
@click.argument("source", metavar="DATA", type=Path)
@click.argument("output_path", metavar="MODEL", type=Path)
def train_extender(
    method: str,
    systems: tuple[Path, ...],
    start_from: str | None,
    noise_directory: Path | None,
    dev: Path | None,
    audio_channel: int,
    source: Path,
    output_path: Path,
    **option_values: str | None,
) -> None:
    """Train a bandwidth extender on wideband speech.

    DATA is a data dir or a directory of audio; no speaker labels are needed. Use the output file
    MODEL with --neural-model or --cvae-model. An option applies only to the methods for which it
    lists a default.

    \b
    Example, which fine-tunes the shipped weights for a custom extractor:
      bwe train-extender --system work/mine --start-from shipped --steps 500 \\
        work/mine/data/train tuned.safetensors
    """
    from bwe.commands import train_extender as training

    settings: NeuralSettings | CvaeSettings = build_settings(
        _SETTINGS_CLASSES[method], select_specified_options(option_values)
    )
    initial_model_path = None
    if start_from:
        pretrained_extenders = {"shipped": Neural(), "neural_high": NeuralHigh()}
        extender = pretrained_extenders.get(start_from, Neural(start_from))
        (initial_model_path,) = extender.list_model_paths()
    lock_path = output_path.parent / f".{output_path.name}.lock"
    with lock_output(output_path, lock_path), open_progress_bar("train") as progress:
        training.train_extender(
            source,
            output_path,
            settings,
            systems=systems,
            sounds=noise_directory,
            dev=dev,
            start_from=initial_model_path,
            audio_channel=audio_channel,
            progress=progress,
        )
    click.echo(f"Wrote {output_path}; use it with --{method}-model={output_path}")


@click.command()
@click.option(
    "--neural-model",
    default="",
    metavar="FILE",
    help="Model file from `bwe train-extender`. [default: the shipped weights]",
)
@click.argument("output_path", metavar="OUT.onnx", type=Path)
def export_extender(neural_model: str, output_path: Path) -> None:
    """Export the neural extender as an ONNX graph.

    The graph's input is narrowband audio upsampled to 16 kHz, and its output is the extended
    audio. Both are shaped (clips, samples). OUT.onnx is replaced only if it is an earlier export.

    \b
    Example: bwe export-extender neural.onnx
    """
    from bwe.extend.neural.network import load_network

    (model_path,) = Neural(neural_model).list_model_paths()
    require_not_input(output_path, [model_path])
    if output_path.is_file() and output_path.stat().st_size and not _is_export(output_path):
        raise BweError(
            f"{output_path}: exists, and `bwe export-extender` did not write it; "
            "delete it, or choose another name"
        )
    with write_atomically(output_path) as temp_path:
        temp_path.write_bytes(load_network(model_path).to_onnx(standalone=True))


def _is_export(path: Path) -> bool:
    from bwe.graphs.runtime import OnnxGraph

    try:
        return OnnxGraph(path, allow_gpu=False).output_names == ["extended"]
    except BweError:
        return False
