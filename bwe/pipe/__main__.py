"""python -P -m bwe.pipe SOURCE [--audio-channel=N] [STEP [--option=value ...] ...]

writes 16-bit WAV to standard output. SOURCE is a file, ARK:OFFSET, or - for standard input.
"""

import sys

from bwe.errors import exit_on_error
from bwe.jobs.process import configure_process


def main(source: str, *args: str) -> None:
    from bwe.audio.io import write_wav_stream
    from bwe.pipe.entry import Pipe, run_pipes

    _, audio = next(run_pipes([("bwe.pipe", Pipe.from_args(source, list(args)))]))
    write_wav_stream(sys.stdout.buffer, audio)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    configure_process()
    with exit_on_error():
        main(*sys.argv[1:])
