"""A program written for a release keeps working, and what it saved still opens. Each folder is a release."""

import functools
import json
from pathlib import Path

import pytest
import safetensors
import torch

import mxarray as mx
from tests.files.samples import assert_same
from tests.releases import write

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/signatures.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def close(found, wanted):
    """Another CPU sums in another order. A changed code or random bit is far larger than that."""
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4 * wanted.abs().max().item())


def test_every_released_name_takes_the_same_calls(release):
    now = write.signatures()
    for name, old in json.loads((release / "signatures.json").read_text()).items():
        *path, last = name.split(".")[1:]
        owner = functools.reduce(getattr, path, mx)
        assert hasattr(owner, last) or last in owner.__match_args__, name
        new = {parameter[0]: (place, *parameter[1:]) for place, parameter in enumerate(now.get(name, old))}
        for place, (parameter, kind, default) in enumerate(old):
            assert new[parameter][1] == kind and (kind == "KEYWORD_ONLY" or new[parameter][0] == place), name
            assert default in (None, new[parameter][2]), name
        added = [value for parameter, value in new.items() if parameter not in [entry[0] for entry in old]]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


def test_saved_values_open_with_their_bytes(release):
    assert_same(mx.load(release / "values.safetensors"), write.values())
    assert_same(torch.load(release / "values.pt", weights_only=True), write.values())


def test_released_values_are_still_written_as_that_release_wrote_them(release, tmp_path):
    mx.save(tmp_path / "now", write.values())
    old, new = (
        safetensors.safe_open(path, "pt") for path in (release / "values.safetensors", tmp_path / "now")
    )
    assert new.metadata() == old.metadata()


def test_pickled_models_run(release):
    results = mx.load(release / "results.safetensors")
    for name, model in torch.load(release / "models.pt", weights_only=False).items():
        close(write.output(name, model)[::8], results[name])
        assert "recipe=" in repr(model)


def test_frozen_state_dicts_load(release):
    results = mx.load(release / "results.safetensors")
    recipes = {"frozen": mx.recipes.nvfp4, "keyed": write.keyed_recipe(), "frozen experts": mx.recipes.w4a8}
    for name, state in torch.load(release / "frozen_states.pt", weights_only=True).items():
        blank = (write.experts() if "experts" in name else write.layers()).requires_grad_(False)
        for parameter in blank.parameters():
            parameter.zero_()
        model = mx.nn.convert(blank, recipes[name], frozen=True)
        model.load_state_dict(state)
        close(write.output(name, model)[::8], results[name])
        assert model.state_dict().keys() == state.keys()


@pytest.mark.parametrize("name", write.RECIPES)
def test_seeded_steps_keep_their_random_bits(release, name):
    results = mx.load(release / "results.safetensors")
    for flipped in (False, True):
        for found, wanted in zip(write.step(name, flipped), results[f"{name} {flipped}"], strict=True):
            close(found, wanted)
