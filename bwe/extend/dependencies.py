"""Static analysis of a user's command or class, to find the files that its output depends on."""

import ast
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

_INPUT_FILE_NAME = re.compile(r".*\.(py|sh|pth?|ckpt|np[yz]|onnx|safetensors|bin|ya?ml|toml|conf)")
"""Code, weights and settings. Any other file that a script names may be its output."""


def list_command_files(command: str, directory: Path) -> list[Path]:
    """Return the files, scripts on PATH and `-m` modules in `command`, and their dependencies."""
    tokens = _split_command(command)
    paths = list(_find_files(tokens, [directory]))
    programs = (shutil.which(token) for token in tokens if token != "bwe" and "/" not in token)
    paths += [Path(program) for program in programs if program and _is_script(Path(program))]
    for module in re.findall(r"python[\d.]* +-m +([\w.]+)", command):
        paths += _find_module_files(f"{module}.__main__", [directory, *_list_local_roots()])
    return _add_dependencies(paths, directory)


def list_class_files(target: str, directory: Path) -> list[Path]:
    """Return the source of `target`, FILE.py:CLASS or MODULE:CLASS, and its dependencies."""
    module = target.rpartition(":")[0] or target
    if module.endswith(".py"):
        return _add_dependencies(_find_files([module], [directory]), directory)
    paths, package = list[Path](), module.partition(".")[0]
    with suppress(ImportError, ValueError):  # Loading the class reports these.
        if package != "bwe" and (spec := find_spec(package)):
            locations = spec.submodule_search_locations or [spec.origin or ""]
            paths += _find_module_files(module, [Path(path).parent for path in locations])
    return _add_dependencies(paths, directory)


def _split_command(command: str) -> list[str]:
    return re.split(r"""[\s=:'";|<]+""", re.sub(r">+\s*\S+", " ", command))


def _find_files(names: Iterable[str], directories: list[Path]) -> Iterator[Path]:
    for name in filter(None, names):
        expanded_name = os.path.expanduser(os.path.expandvars(name))  # noqa: PTH111  Never raises.
        yield from filter(Path.is_file, (directory / expanded_name for directory in directories))


def _is_script(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(2) == b"#!"
    return False


def _list_local_roots() -> list[Path]:
    """Return the directories of `sys.path` that hold neither Python nor installed packages."""
    return [
        root
        for root in (Path(entry).absolute() for entry in sys.path)
        if root.name not in ("site-packages", "dist-packages", "lib-dynload")
        and root != Path(os.__file__).parent
    ]


def _find_module_files(module: str, roots: list[Path]) -> Iterator[Path]:
    """Yield the source of `module` and of its parent packages. bwe has its own version numbers."""
    parts = module.split(".")
    for count in range(1, len(parts) + 1) if parts[0] != "bwe" else ():
        stem = "/".join(parts[:count])
        yield from _find_files([f"{stem}.py", f"{stem}/__init__.py"], roots)


def _add_dependencies(initial_paths: Iterable[Path], directory: Path) -> list[Path]:
    paths = list(dict.fromkeys(initial_paths))
    for path in paths:  # Also visits the paths that the loop appends.
        for dependency in _iterate_dependencies(path, directory):
            if not any(map(dependency.samefile, paths)):
                paths.append(dependency)
    return paths


def _iterate_dependencies(path: Path, directory: Path) -> Iterator[Path]:
    """Yield the local modules that the script `path` imports, and the input files that it names."""
    if path.suffix not in (".py", ".sh") and not _is_script(path):
        return
    source = path.read_text("utf-8-sig", "replace")
    try:
        nodes = list(ast.walk(ast.parse(source)))
        names = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    except SyntaxError:  # A shell script.
        nodes, names = [], [token.lstrip(")}") for token in _split_command(source)]
        names += [Path(name).name for name in names]  # For "$(dirname "$0")/enhance.py".
    yield from _find_files(filter(_INPUT_FILE_NAME.fullmatch, names), [directory, path.parent])
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            module = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if level := getattr(node, "level", 0):
                roots = list(path.parents[level - 1 : level])
            else:  # A module's siblings are importable, and so is an installed package's own root.
                package = module.partition(".")[0]
                roots = [parent.parent for parent in path.parents if parent.name == package]
                roots += [] if path.parent.name == "site-packages" else [path.parent]
                roots += _list_local_roots()
            yield from _find_module_files(module, roots)
