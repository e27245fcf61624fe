import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

FILES = Path(__file__).parent / "files"


class Sample:
    """A copy of one of the checkpoints that generate.py wrote, to read or to damage."""

    def __init__(self, name, folder):
        self.folder = shutil.copytree(FILES / name, folder / name)
        (self.file,) = self.folder.glob("*.safetensors")
        self.stored = load_file(FILES / name / self.file.name)
        self.decoded = load_file(FILES / f"{name}.decoded.safetensors")

    def store(self, changes):
        """Replace tensors, or with None remove them."""
        self.stored = {name: value for name, value in {**self.stored, **changes}.items() if value is not None}
        save_file(self.stored, self.file)

    def configure(self, filename, path, value):
        content = inner = json.loads((self.folder / filename).read_text())
        *parents, key = path.split("/")
        for parent in parents:
            inner = inner[parent]
        inner[key] = value
        (self.folder / filename).write_text(json.dumps(content))

    def shard(self):
        """Give every tensor a file of its own."""
        self.file.unlink()
        homes = {name: f"{number}.safetensors" for number, name in enumerate(self.stored)}
        for name, home in homes.items():
            save_file({name: self.stored[name]}, self.folder / home)
        (self.folder / f"{self.file.name}.index.json").write_text(json.dumps({"weight_map": homes}))
        return homes


@pytest.fixture
def sample(tmp_path):
    return lambda name: Sample(name, tmp_path)
