import ast
from pathlib import Path

import pytest

import oomwise
from oomwise.diagnose.registry import CAUSES

PACKAGE = Path(oomwise.__file__).parent
FOLDER = PACKAGE / "diagnose" / "causes"
NAMES = {cause.name for cause in CAUSES}


@pytest.mark.parametrize("field", ["name", "precedence"])
def test_no_two_causes_share_a_name_or_a_precedence(field):
    assert len({getattr(cause, field) for cause in CAUSES}) == len(CAUSES)


def test_each_cause_has_a_file_and_a_test_file_of_its_name():
    modules = {path.stem for path in FOLDER.glob("*.py")} - {"__init__"}
    tested = {path.stem.removeprefix("test_") for path in Path(__file__).parent.glob("test_*.py")} - {"registry"}
    assert modules == tested == {name.replace("-", "_") for name in NAMES}


def test_a_cause_supersedes_only_other_real_causes():
    assert [name for cause in CAUSES for name in cause.supersedes if name not in NAMES - {cause.name}] == []


def test_no_code_outside_the_causes_spells_the_name_of_one():
    spelled = [
        f"{path.relative_to(PACKAGE)}:{node.lineno} {node.value}"
        for path in PACKAGE.rglob("*.py")
        if path.parent != FOLDER
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in NAMES
    ]
    assert spelled == []
