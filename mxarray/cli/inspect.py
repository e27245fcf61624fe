"""List a checkpoint's layers, their formats and their bits per weight. Only headers are read."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from mxarray.checkpoints.checkpoint import Checkpoint
from mxarray.checkpoints.scheme import Inputs
from mxarray.checkpoints.sources import locate
from mxarray.cli.arguments import CommandError, Once, output_file, write_json
from mxarray.cli.table import table
from mxarray.core.tensor import QuantizedTensor

_HEADER = ("weight", "count", "shape", "format", "inputs", "bits", "size")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Entry(NamedTuple):
    name: str
    shape: list[int] | None
    format: str | None
    """None if it cannot be read."""
    inputs: str | None
    is_quantized: bool
    values: int
    bytes: int
    """In the files, with its scales."""
    error: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder, a safetensors file or a hub id")
    parser.add_argument(
        "--all", action="store_true", help="list every tensor, also vectors, and each layer by itself"
    )
    parser.add_argument(
        "--json", action=Once, type=output_file, metavar="FILE", help="write every tensor here"
    )


def _describe(inputs: Inputs | None) -> str | None:
    if inputs is None:
        return None
    return f"{'static' if inputs.static else 'dynamic'} {inputs.quantizer.format}"


def _entry(checkpoint: Checkpoint, name: str) -> Entry:
    size = checkpoint.stored_bytes(name)
    try:
        value = checkpoint.outline(name)
        inputs = _describe(checkpoint.inputs(name, is_outline=True)) if name in checkpoint.quantized else None
    except ValueError as error:
        return Entry(name, None, None, None, False, 0, size, str(error.__cause__ or error))
    format = str(value.format if isinstance(value, QuantizedTensor) else value.dtype).removeprefix("torch.")
    return Entry(
        name, list(value.shape), format, inputs, name in checkpoint.quantized, value.shape.numel(), size
    )


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"


def _bits(entries: Sequence[Entry]) -> str:
    values = sum(entry.values for entry in entries)
    return f"{8 * sum(entry.bytes for entry in entries) / values:.2f}" if values else "-"


def _printable(text: str) -> str:
    """A name comes from the file, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _natural(entry: Entry) -> list[Any]:
    return [(len(part), part) if part.isdecimal() else (0, part) for part in entry.name.split(".")]


def _rows(entries: Sequence[Entry], singly: bool) -> list[list[str]]:
    """Layers that differ only in their numbers share a row."""
    alike: dict[tuple[str, ...], list[Entry]] = {}
    for entry in sorted(entries, key=_natural):
        if singly or entry.shape is None or len(entry.shape) > 1:
            shape = "?" if entry.shape is None else "x".join(map(str, entry.shape)) or "scalar"
            name = entry.name if singly else _NUMBER.sub("*", entry.name)
            alike.setdefault((name, shape, entry.format or "unreadable", entry.inputs or "-"), []).append(
                entry
            )
    return [
        [
            _printable(name if len(group) > 1 else group[0].name),
            str(len(group)),
            *cells,
            _bits(group),
            _size(sum(entry.bytes for entry in group)),
        ]
        for (name, *cells), group in alike.items()
    ]


def _totals(entries: Sequence[Entry]) -> list[str]:
    read = [entry for entry in entries if entry.error is None]
    quantized = [entry for entry in read if entry.is_quantized]
    values, size = sum(entry.values for entry in read), _size(sum(entry.bytes for entry in read))
    which = "All tensors" if len(read) == len(entries) else "Readable tensors"
    lines = [f"{which}: {values:,} values in {size}, {_bits(read)} bits per weight."]
    if count := sum(entry.values for entry in quantized):
        lines.append(
            f"Quantized: {count / values:.1%} of them, at {_bits(quantized)} bits with their scales."
        )
    return lines


def _notes(checkpoint: Checkpoint, entries: Sequence[Entry]) -> list[str]:
    reasons: dict[str, list[str]] = {}
    for entry in entries:
        if entry.error is not None:
            reasons.setdefault(entry.error, []).append(entry.name)
    notes = [
        f"Unreadable: {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {reason}"
        for reason, names in reasons.items()
    ]
    notes += [f"Not applied: {each.key}, which {each.effect}." for each in checkpoint.unapplied]
    return [_printable(note) for note in dict.fromkeys(notes)]


def run(options: argparse.Namespace) -> None:
    try:
        checkpoint = Checkpoint(locate(options.source), "inspect", headers_only=True)
        entries = [_entry(checkpoint, name) for name in checkpoint]
    except (ImportError, OSError, TypeError, ValueError) as error:
        raise CommandError(str(error)) from error
    # A layer's input scales and the like take room, but are no weights.
    companions = {name for weight in checkpoint.quantized for name in checkpoint.companions(weight)}
    entries = [entry._replace(values=0) if entry.name in companions else entry for entry in entries]
    listed = [entry for entry in entries if options.all or entry.name not in companions]
    print(f"{_printable(options.source)}: {checkpoint.family or 'not quantized'}, {len(entries)} tensors\n")
    print(table(_HEADER, _rows(listed, options.all)), end="\n\n")
    print(*_totals(entries), *_notes(checkpoint, entries), sep="\n")
    if options.json is not None:
        unapplied = {each.key: each.effect for each in checkpoint.unapplied}
        tensors = [entry._asdict() for entry in entries]
        write_json(options.json, {"family": checkpoint.family, "not_applied": unapplied, "tensors": tensors})
