"""Each TensorRT name in the source is in TensorRT 10, 11 and RTX, or is used behind a `hasattr`.

data/tensorrt-names.tsv lists the names in the Python bindings of 10.8, 10.16, 11.4 and RTX 1.7.
"""

import ast
import csv

import pytest

from ..helpers import ROOT

with (ROOT / "tests/data/tensorrt-names.tsv").open(newline="") as table:
    EVERYWHERE = {name: set(marks) == {"y"} for name, *marks in list(csv.reader(table, delimiter="\t"))[1:]}

# The class of each variable that holds a TensorRT object, in the files that touch TensorRT.
CLASSES = {
    "_core/gpu/tensorrt.py": {
        **dict.fromkeys(["engine", "_engine"], "ICudaEngine"),
        "builder": "Builder",
        "config": "IRuntimeConfig",
        "_cache": "IRuntimeCache",
        "strategies": "DynamicShapesKernelSpecializationStrategy",
        "context": "IExecutionContext",
    },
    "_build/builder/worker.py": {
        "builder": "Builder",
        "network": "INetworkDefinition",
        "parser": "OnnxParser",
        "error": "ParserError",
        "config": "IBuilderConfig",
        "profile": "IOptimizationProfile",
        "tensor": "ITensor",
        "runtime": "Runtime",
        "engine": "ICudaEngine",
        "timings": "ITimingCache",
    },
    "_build/builder/log.py": {},
    "_runtime/loaded.py": {
        "runtime": "Runtime",
        "native": "ICudaEngine",
        "context": "IExecutionContext",
        "refitter": "Refitter",
        "settings": "ISerializationConfig",
    },
    "_runtime/layer_times.py": {"native": "IExecutionContext", "engine": "ICudaEngine"},
    "_runtime/plans.py": {"engine": "ICudaEngine"},
    "_runtime/context.py": {"native": "IExecutionContext"},
    "_cli/inspect.py": {"engine": "ICudaEngine"},
}


def names(node, classes):
    """The table's name for an attribute access, if it is one of TensorRT's."""
    if not isinstance(node, ast.Attribute) or node.attr.startswith("__"):
        return None
    owner = getattr(node.value, "id", getattr(node.value, "attr", None))
    if owner in ("trt", "_trt"):
        return node.attr
    if owner in classes:
        return f"{classes[owner]}.{node.attr}"
    outer = names(node.value, {})
    return outer and f"{outer}.{node.attr}"


def unguarded(node, classes, guarded=False):
    tests = (
        [node.test] if isinstance(node, (ast.If, ast.IfExp)) else node.values if isinstance(node, ast.BoolOp) else []
    )
    guarded = guarded or any(
        "hasattr(" in (text := ast.unparse(test)) or text == "self._cache is None" for test in tests
    )
    name = names(node, classes)
    if name and not (EVERYWHERE.get(name) or (guarded and name in EVERYWHERE)):
        yield name
    for child in ast.iter_child_nodes(node):
        yield from unguarded(child, classes, guarded)


@pytest.mark.parametrize("file", CLASSES)
def test_names_exist_in_every_variant_or_are_guarded(file):
    tree = ast.parse((ROOT / "torch2engine" / file).read_text())
    assert any(names(node, CLASSES[file]) for node in ast.walk(tree))
    assert list(unguarded(tree, CLASSES[file])) == []


def test_no_other_file_touches_tensorrt():
    package = ROOT / "torch2engine"
    touching = {
        p.relative_to(package).as_posix()
        for p in package.rglob("*.py")
        if any(names(n, {}) for n in ast.walk(ast.parse(p.read_text())))
    }
    assert touching == set(CLASSES)


def test_the_check_can_fail():
    code = "config.set_flag(trt.BuilderFlag.FP16); config.no_such_name; trt.IRuntimeCache"
    found = list(unguarded(ast.parse(code), {"config": "IBuilderConfig"}))
    assert found == ["BuilderFlag.FP16", "IBuilderConfig.no_such_name", "IRuntimeCache"]
