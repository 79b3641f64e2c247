"""No module of these parts imports itself through others, even inside a function or for types."""

import graphlib

import pytest
from test_layout import PACKAGE, files_of, imported


@pytest.mark.parametrize("part", ["targets", "runtime", "compiler", "export", "tuning", "cli"])
def test_there_is_an_order_to_import_them_in(part):
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in files_of(part)
    }
    needs = {
        module: {each for name in imported(path) for each in (name, name.rpartition(".")[0])}
        for module, path in paths.items()
    }
    assert any(needed & paths.keys() for needed in needs.values())
    graphlib.TopologicalSorter(needs).prepare()
