"""Kaldi's nnet3 model format (final.raw): the graph's node lines, then its components."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bwe.data.objects import BINARY_MARKER, KaldiReader, encode_array, open_reader

_INTEGER_FIELD_PATTERN = re.compile(r".*(Dim|Period|Context|Features)|Rank.*")
_ARRAY_TOKENS = (b"FV ", b"FM ", b"DV ", b"DM ", b"CM ", b"CM2", b"CM3")


@dataclass(frozen=True)
class Component:
    """`component_type` omits the `Component` suffix. A field without a value is stored as True."""

    component_type: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Nnet3:
    """The node lines, such as `input-node name=input dim=30`, and the components by name."""

    nodes: list[str]
    components: dict[str, Component]

    @classmethod
    def read(cls, path: Path) -> Nnet3:
        """Read a text or binary model."""
        with open_reader(path) as reader:
            reader.expect_token("<Nnet3>")
            reader.skip_whitespace()
            nodes = []
            while line := reader.file.readline().strip():
                nodes.append(line.decode(errors="replace"))
            reader.expect_token("<NumComponents>")
            reader.read_number(is_integer=True)
            components = {}
            while (token := reader.read_token()) != "</Nnet3>":
                if token != "<ComponentName>":
                    raise reader.create_format_error()
                name = reader.read_token()
                components[name] = _read_component(reader)
        return cls(nodes, components)

    def write(self, path: Path) -> None:
        """Write a binary model. A Python `float` is stored in 32 bits, an `np.float64` in 64."""
        graph = "".join(f"{line}\n" for line in self.nodes)
        parts = [BINARY_MARKER, f"<Nnet3> \n{graph}\n<NumComponents> ".encode()]
        parts.append(_encode_value(len(self.components)))
        for name, component in self.components.items():
            parts.append(f"<ComponentName> {name} <{component.component_type}Component> ".encode())
            parts += [
                f"<{key}> ".encode() + _encode_value(value)
                for key, value in component.fields.items()
            ]
            parts.append(f"</{component.component_type}Component> ".encode())
        path.write_bytes(b"".join([*parts, b"</Nnet3> "]))


def _encode_value(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        return encode_array(value.astype(np.float32))
    if isinstance(value, bool):
        return b"T" if value else b"F"
    if isinstance(value, np.float64):
        return struct.pack("<bd", 8, value)
    return struct.pack("<bi" if isinstance(value, int) else "<bf", 4, value)


def _read_component(reader: KaldiReader) -> Component:
    tag, fields = reader.read_token().strip("<>"), {}
    while (token := reader.read_token()) != f"</{tag}>":
        if not re.fullmatch(r"<[\w-]+>", token):
            raise reader.create_format_error()
        values = []
        while _peek_token(reader)[:1] != b"<":
            values.append(_read_value(reader, token[1:-1]))
        fields[token[1:-1]] = values[0] if values else True
    return Component(tag.removesuffix("Component"), fields)


def _peek_token(reader: KaldiReader) -> bytes:
    reader.skip_whitespace()
    return reader.peek(3)


def _read_value(reader: KaldiReader, field_name: str) -> Any:
    prefix = _peek_token(reader)
    if prefix in _ARRAY_TOKENS or prefix[:1] == b"[":
        return reader.read_array().astype(np.float32, copy=False)
    if prefix[:1] in (b"T", b"F"):
        return reader.file.read(1) == b"T"
    return reader.read_number(is_integer=bool(_INTEGER_FIELD_PATTERN.fullmatch(field_name)))
