"""The plugin keeps to its two seams: src/bridge/ for the core, and _compat/ for PyTorch."""

import ast
import re
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import PrepareModuleInput

PLUGIN = Path(__file__).parents[2] / "plugin"
# The classes that the package derives from, or whose instances it handles.
PYTORCH_CLASSES = (DTensor, torch.nn.Module, torch.optim.Optimizer, PrepareModuleInput)
PYTORCH_MEMBERS = {name for kind in PYTORCH_CLASSES for name in dir(kind)}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def members_defined_in(tree):
    """Methods, annotated fields, and attributes that are set on self."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    yield member.name
                elif isinstance(member, ast.AnnAssign):
                    yield member.target.id
        is_store = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_store and ast.unparse(node.value) == "self":
            yield node.attr


def private_uses(tree, ours):
    """The private names in it that are not `ours`."""

    def of_module(path):
        return path.split(".") if re.match(r"torch(ao)?\.", path) else []

    names = list(members_defined_in(tree))
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names.append(node.attr)
        elif isinstance(node, ast.Call) and re.fullmatch("...attr", ast.unparse(node.func)):
            names.append(str(getattr(node.args[1], "value", "")))
        elif isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            modules.append(str(node.value))
    foreign = (set(names) - ours) | {part for path in modules for part in of_module(path)}
    return sorted(filter(is_private, foreign))


def test_only_compat_uses_private_names_of_pytorch():
    files = [*PLUGIN.glob("*fp8comm*/**/*.py"), *PLUGIN.glob("fp8comm/*.pyi")]
    trees = {file: ast.parse(file.read_text()) for file in files if "_compat" not in file.parts}
    del trees[PLUGIN / "fp8comm/_C.pyi"]
    stub = ast.parse((PLUGIN / "fp8comm/_C.pyi").read_text())
    ours = {name for tree in (*trees.values(), stub) for name in members_defined_in(tree)}
    ours = (ours - PYTORCH_MEMBERS) | set(dir(namedtuple("Record", "")))
    ours.add("_exit")  # os._exit is public.
    found = {str(file): names for file in trees if (names := private_uses(trees[file], ours))}
    assert not found


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("torch._C._current_graph_task_id()", ["_C", "_current_graph_task_id"]),
        ("from torch.utils._pytree import tree_leaves", ["_pytree"]),
        ("import torch._dynamo", ["_dynamo"]),
        ("sys.modules.get('torch._inductor.lowering')", ["_inductor"]),
        ("getattr(x, '_local_tensor', x)", ["_local_tensor"]),
        ("class Style:\n def _apply(self): self._own()", ["_apply"]),
    ],
)
def test_the_search_finds_each_kind_of_use(source, expected):
    assert private_uses(ast.parse(source), {"_own"}) == expected


def test_the_extension_reaches_the_core_only_through_the_bridge():
    beyond = r'#include ["<](?:kernels/|src/(?!bridge/)).*|(?:(?<!:)|fp8comm::)detail::\w+|::Impl\b'
    sources = {file: file.read_text() for file in PLUGIN.glob("csrc/**/*.[ch]pp")}
    assert any('#include "src/bridge/' in text for text in sources.values())
    found = {str(file): uses for file in sources if (uses := re.findall(beyond, sources[file]))}
    assert not found
