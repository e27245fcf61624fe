"""Putting a checkpoint's files into a folder, whole or not at all."""

import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file

from mxarray.checkpoints.writing.writer import Tensors

# The files of an earlier checkpoint that a reader would take for part of the new one.
_STALE = re.compile(
    r"(model|quant_model_weights)(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|quant_model_description\.json|hf_quant_config\.json"
)


def write_json(file: Path, content: object) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_shards(folder: Path, stem: str, tensors: Tensors, max_shard_size: int | str) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    for file, names in split.filename_to_tensors.items():
        shard, seen = {}, set()
        for name in names:
            tensor = tensors[name].detach().cpu().contiguous()
            address = tensor.untyped_storage().data_ptr()  # safetensors refuses tensors that share memory
            shard[name] = tensor.clone() if address in seen else tensor
            seen.add(address)
        (path := folder / file).touch()
        mode = path.stat().st_mode  # safetensors makes a file that only its owner can read
        save_file(shard, path, {"format": "pt"})
        path.chmod(mode)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / f"{stem}.safetensors.index.json", index)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder whose files take the place of the checkpoint in `folder`, if the block succeeds.

    Other files stay. All is written before anything is moved, and a failure among the moves is undone.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".mxarray-", dir=folder) as new:
            yield Path(new)
            _swap(Path(new), folder)
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def _swap(new: Path, folder: Path) -> None:
    """The config leaves first and arrives last, so a process that is killed leaves no mixture that loads."""
    arriving = sorted(new.iterdir(), key=lambda file: file.name == "config.json")
    leaving = [file for file in folder.iterdir() if _STALE.fullmatch(file.name) or (new / file.name).exists()]
    # Apart from the new files, so that it outlives a failure to undo.
    old = Path(tempfile.mkdtemp(prefix=".mxarray-old-", dir=folder))
    moves = [(file, old / file.name) for file in sorted(leaving, key=lambda file: file.name != "config.json")]
    done = []
    try:
        for source, target in moves + [(file, folder / file.name) for file in arriving]:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        old.rmdir()
        raise
    shutil.rmtree(old)
