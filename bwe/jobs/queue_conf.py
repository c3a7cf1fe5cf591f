"""Parser for conf/slurm.conf and conf/queue.conf, which map $cmd options to scheduler flags."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from bwe.errors import BweError
from bwe.util.files import read_numbered_lines
from bwe.util.options import format_option_name

_LINE_FORMATS = "'command <submit line>', 'default name=value' or 'option name=value <flags>'"


def build_submit_command(path: Path, options: Mapping[str, str]) -> str:
    """Return the shell command that submits a job with these `--name value` options."""
    command, defaults, rules = "", {}, {}
    for line_number, line in read_numbered_lines(path):
        if not (text := line.partition("#")[0].strip()):
            continue
        if match := re.fullmatch(r"command\s+(.+)", text):
            command = match[1]
        elif match := re.fullmatch(r"default\s+([\w-]+)\s*=\s*(\S+)", text):
            defaults[format_option_name(match[1])] = match[2]
        elif match := re.fullmatch(r"option\s+([\w-]+)\s*=\s*(\S+)\s*(.*)", text):
            rules[format_option_name(match[1]), match[2]] = match[3]
        else:
            raise BweError(f"{path}:{line_number}: cannot read {text!r}; write {_LINE_FORMATS}")
    if not command:
        raise BweError(f"{path}: has no command line; add one, such as 'command sbatch'")
    args = [command]
    for name, value in (defaults | {n.replace("_", "-"): v for n, v in options.items()}).items():
        flags = rules.get((name, value), rules.get((name, "*")))
        if flags is None:
            missing_line = f"option {name[2:].replace('-', '_')}=* <flags with $0>"
            raise BweError(f"{path}: has no rule for {name} {value}; add a line '{missing_line}'")
        args.append(flags.replace("$0", shlex.quote(value)))
    return " ".join(filter(None, args))
