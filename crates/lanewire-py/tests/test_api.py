"""What is public. `system.sh` has stubtest compare each signature with the stubs."""

import ast
import inspect
import re
from pathlib import Path

import lanewire

ROOT = Path(__file__).parents[3]
STUBS = ast.parse((ROOT / "crates/lanewire-py/python/lanewire/_native.pyi").read_text())
CLASSES = {node.name: node for node in STUBS.body if isinstance(node, ast.ClassDef)}
# Only the backends of PyTorch and Dask use them.
del CLASSES["Borrowed"], CLASSES["BufferPool"]
PUBLIC = {name: node for name, node in CLASSES.items() if not name.startswith("_")}


def test_the_package_has_the_classes_of_the_stubs_and_the_errors_of_the_manual():
    manual = (ROOT / "docs/python.md").read_text("utf-8")
    rows = re.findall(r"^\| (`\w+Error`[^|]*)", manual, re.MULTILINE)
    promised = sorted([*PUBLIC, "Error", *re.findall(r"\w+", " ".join(rows))])
    assert sorted(lanewire.__all__) == promised
    assert [name for name in dir(lanewire) if not name.startswith("_")] == promised
    assert {getattr(lanewire, name).__module__ for name in promised} == {"lanewire"}


def test_each_class_has_the_members_of_its_stub_with_docstrings():
    for name, stub in PUBLIC.items():
        kind = getattr(lanewire, name)
        members = {member for member in vars(kind) if not member.startswith("__")}
        stubbed = {node.name for node in stub.body if isinstance(node, ast.FunctionDef)}
        assert members == {member for member in stubbed if not member.startswith("__")}
        for each in (kind, *(getattr(kind, member) for member in members)):
            assert inspect.getdoc(each), each


def test_stats_have_the_keys_of_their_stubs(pair):
    def keys(name):
        return {field.target.id for field in CLASSES[name].body}

    pair.alice.send(pair.to_bob, 1, b"", level="delivered")
    stats = pair.alice.stats()
    assert set(stats) == keys("_Stats")
    assert [(set(lane), lane["rdma"]) for lane in stats["lanes"]] == [
        (keys("_LaneStats"), None)
    ]
