"""A ScaledTensor in a file of torch.save."""

import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch

import fp8comm
from fp8comm import Recipe
from samples import assert_same, noise

RELEASE_0_1 = Path(__file__).parent / "data" / "scaled_tensors_0_1.pt"
RECIPES = [
    *map(Recipe, ("tensor", "row", "block", "tile", "mx")),
    Recipe("block", torch.float8_e5m2, pow2=True, stochastic=True, seed=2**64 - 1),
]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.scaling)
def test_it_loads_with_weights_only(device, recipe):
    scaled = fp8comm.quantize(noise(3, 130).to(device), recipe)
    loaded = torch.load(saved(scaled), weights_only=True)
    assert (loaded.recipe, loaded.data.device) == (recipe, scaled.data.device)
    assert_same(loaded.dequantize(), scaled.dequantize())


def test_a_file_of_release_0_1_loads(device):
    """Never write it again."""
    file = torch.load(RELEASE_0_1, map_location=device, weights_only=True)
    assert [scaled.recipe for scaled in file["scaled"]] == RECIPES
    for scaled, values in zip(file["scaled"], file["values"], strict=True):
        assert_same(scaled.dequantize(torch.float32), values)


def test_a_file_holds_no_private_name():
    archive = zipfile.ZipFile(saved(fp8comm.quantize(torch.ones(4))))
    [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    words = {word for _, word, _ in pickletools.genops(archive.read(name)) if type(word) is str}
    assert {"fp8comm ScaledTensor", "fp8comm Recipe", "data"} <= words
    assert not [word for word in words if word.startswith(("_", "fp8comm."))]


def test_a_loaded_one_is_checked_like_a_new_one():
    scaled = fp8comm.quantize(torch.ones(2, 256))
    scaled.scale.resize_(3)
    with pytest.raises(ValueError, match=r"ScaledTensor: scale has shape \[3\]"):
        torch.load(saved(scaled), weights_only=True)

    scaled = fp8comm.quantize(torch.ones(2, 256), Recipe(seed=1))
    object.__setattr__(scaled.recipe, "seed", -1)
    with pytest.raises(ValueError, match="Recipe: seed is -1"):
        torch.load(saved(scaled), weights_only=True)
