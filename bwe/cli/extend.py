"""`bwe extend`, `narrow`, `enhance` and `apply`. local/bwe_apply.py also runs `apply`."""

from pathlib import Path

import click

from bwe.augment import CHANNELS, Narrow
from bwe.cli.common import (
    CONTEXT_SETTINGS,
    audio_channel_option,
    build_field_options,
    note,
    select_specified_options,
)
from bwe.enhance import DEFAULT_MODEL_PATH, Enhance
from bwe.errors import BweError
from bwe.extend import DEFAULT_METHOD, METHODS, STUDENT, Extender, get_extender_class, read_config
from bwe.util.options import format_option_name, get_field_types
from bwe.util.progress import open_progress_bar

_DEFAULT_CONFIG = Path("conf/bwe.conf")
_method_option = click.option(
    "--method",
    help=f"Bandwidth extension method: {', '.join(METHODS)}. "
    f"[default: the first in the config, or else {DEFAULT_METHOD}]",
)
_config_option = click.option(
    "--config",
    type=Path,
    help=f"File of extender options. It overrides ./{_DEFAULT_CONFIG}, which is read if it exists; "
    "command-line options override both.",
)
_force_option = click.option(
    "--force", is_flag=True, help="Overwrite output files even if this command did not write them."
)
_SETTING_HELP = {
    "shift_gain_db": "Gain of the frequency-shifted high band in dB.",
    "lpas_order": "Linear prediction order.",
    "lpas_gain_db": "Gain of the synthesised high band in dB.",
    "alpha": "Exponent of the non-linearity sgn(u) * |u|^alpha * beta.",
    "beta": "Linear gain of the non-linearity.",
    "limit": "Amplitude limit of the non-linearity's output, with active speech at -56 dBFS.",
    "cvae_model": "Model file from `bwe train-extender --method cvae`.",
    "neural_model": "Model file from `bwe train-extender`.",
}
_method_options = build_field_options(
    {method: get_extender_class(method) for method in METHODS}, _SETTING_HELP
)


def _build_enhancer(model: str) -> Enhance:
    if not model or Path(model).resolve() == DEFAULT_MODEL_PATH.resolve():
        note(
            "the shipped mask raises the EER of pretrained extractors (measured on CAM++ and "
            "ResNet34), so pass unprocessed audio to those; it helps only small extractors such "
            "as the recipe's TDNN"
        )
    return Enhance(model)


def _resolve_extender(
    default_config_path: Path, config_path: Path | None, option_values: dict[str, str | None]
) -> Extender:
    """Build the extender from the conf files and the command line, which takes precedence."""
    config_paths = [default_config_path] if default_config_path.exists() else []
    if config_path:
        config_paths.append(config_path)
    options = select_specified_options(option_values)
    config = read_config(*config_paths, overrides=options)
    method = next((method for method in config.methods if method != STUDENT), STUDENT)
    if len(config.methods) > 1 and "method" in options:
        raise BweError(
            f"--method {option_values['method']}: specify one method, and run once for each"
        )
    extender = config.build_extender(method)
    for name in options:
        if name != "method" and name not in get_field_types(type(extender)):
            owner = next(m for m in METHODS if name in get_field_types(get_extender_class(m)))
            option_name = format_option_name(name)
            raise BweError(
                f"{option_name} is an option of {owner}, and the method is {method}; "
                f"add --method {owner}, or omit {option_name}"
            )
    if len(config.methods) > 1:
        location = config.method_location
        note(f"using {method}, the first extender in {location}; --method selects another")
    return extender


@click.command()
@_method_option
@_config_option
@audio_channel_option
@_force_option
@_method_options
@click.argument("input_path", metavar="IN")
@click.argument("output_path", metavar="OUT")
def extend(
    config: Path | None,
    audio_channel: int,
    force: bool,
    input_path: str,
    output_path: str,
    **option_values: str | None,
) -> None:
    """Extend narrowband audio to 16 kHz wideband.

    IN and OUT are two files, two directories, or - for stdin and stdout. Wideband input is only
    resampled. With a large pretrained extractor, `bwe adapt` lowers the EER more, and methods other
    than neural raise it.

    \b
    Example: bwe extend call.wav wide/call.wav
    """
    from bwe.extend.files import extend_path

    extender = _resolve_extender(_DEFAULT_CONFIG, config, option_values)
    with open_progress_bar("extend") as progress:
        extend_path(extender, input_path, output_path, note, progress, audio_channel, force=force)


@click.command()
@click.option(
    "--channel",
    type=click.Choice(list(CHANNELS)),
    default="plain",
    show_default=True,
    help="Telephone channel (filter and codec) to simulate; plain only downsamples.",
)
@audio_channel_option
@_force_option
@click.argument("input_path", metavar="IN")
@click.argument("output_path", metavar="OUT")
def narrow(
    channel: str, audio_channel: int, force: bool, input_path: str, output_path: str
) -> None:
    """Simulate a telephone channel, and write 8 kHz audio.

    IN and OUT are two files, two directories, two data dirs, or - for stdin and stdout.

    \b
    Example: bwe narrow --channel g711 speech/eval calls
    """
    from bwe.commands.apply import apply_to_data_dir
    from bwe.extend.files import extend_path
    from bwe.pipe.sources import is_data_dir

    transform, has_wav_scp = Narrow(channel), is_data_dir(Path(input_path))
    if force and has_wav_scp:
        note(f"--force is ignored for the data dir {input_path}; its audio goes to a new directory")
    with open_progress_bar("narrow") as progress:
        if has_wav_scp:
            apply_to_data_dir(
                input_path,
                output_path,
                None,
                transform,
                write_audio=True,
                audio_channel=audio_channel,
                progress=progress,
            )
        else:
            extend_path(
                transform, input_path, output_path, note, progress, audio_channel, force=force
            )


@click.command()
@click.option(
    "--model",
    default="",
    metavar="FILE",
    help="Enhancer model from the recipe's noise study. [default: the shipped mask]",
)
@audio_channel_option
@_force_option
@click.argument("input_path", metavar="IN")
@click.argument("output_path", metavar="OUT")
def enhance(model: str, audio_channel: int, force: bool, input_path: str, output_path: str) -> None:
    """Suppress noise for the recipe's TDNN; harms pretrained models.

    The shipped mask raised the EER of both pretrained extractors that were measured, CAM++ and
    ResNet34, so pass unprocessed audio to such models. The output is not meant for listening.

    IN and OUT are two files, two directories, or - for stdin and stdout.

    \b
    Example: bwe enhance noisy_call.wav - | bwe extend - wide.wav
    """
    from bwe.extend.files import extend_path

    enhancer = _build_enhancer(model)
    with open_progress_bar("enhance") as progress:
        extend_path(enhancer, input_path, output_path, note, progress, audio_channel, force=force)


@click.command(context_settings=CONTEXT_SETTINGS)
@_method_option
@_config_option
@click.option(
    "--channel",
    type=click.Choice(list(CHANNELS)),
    help="Telephone channel to simulate before extension, for wideband input. [default: none]",
)
@click.option(
    "--enhance",
    "enhancer",
    metavar="FILE",
    help="Enhancer model to apply before extension, or `shipped` for the shipped mask, which "
    "raises the EER of pretrained extractors. [default: none]",
)
@click.option(
    "--write-audio", is_flag=True, help="Write WAV files in DST_DATA instead of pipe commands."
)
@audio_channel_option
@_method_options
@click.argument("source_dir", metavar="SRC_DATA", type=Path)
@click.argument("output_directory", metavar="DST_DATA", type=Path)
@click.pass_obj
def apply(
    default_config: Path | None,
    config: Path | None,
    channel: str | None,
    write_audio: bool,
    enhancer: str | None,
    audio_channel: int,
    source_dir: Path,
    output_directory: Path,
    **option_values: str | None,
) -> None:
    """Add bandwidth extension to a data dir's wav.scp.

    Writes DST_DATA, a copy of SRC_DATA in which each wav.scp entry is piped through the extender.

    \b
    Example: bwe apply --method lpas data/calls data/calls_lpas
    In a checkout: local/bwe_apply.py --method lpas data/calls data/calls_lpas
    """
    from bwe.commands.apply import apply_to_data_dir

    extender = _resolve_extender(default_config or _DEFAULT_CONFIG, config, option_values)
    model_path = str(Path(enhancer).absolute()) if enhancer and enhancer != "shipped" else ""
    enhance_step = _build_enhancer(model_path) if enhancer else None
    with open_progress_bar("extend") as progress:
        is_narrowband = apply_to_data_dir(
            source_dir,
            output_directory,
            extender,
            Narrow(channel) if channel else None,
            enhance=enhance_step,
            write_audio=write_audio,
            audio_channel=audio_channel,
            progress=progress,
        )
    if not is_narrowband:
        note(
            f"{source_dir}: is wideband, so its pipes only resample; "
            "pass --channel plain to make it narrowband first"
        )
