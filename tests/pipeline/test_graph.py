"""What dvc.yaml declares, against what the stages really use."""

import ast
import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from calitune.params.schema import Params

ROOT = Path(__file__).parents[2]
STAGES = {
    name: entry.get("do", entry)
    for name, entry in YAML(typ="safe").load(ROOT / "dvc.yaml")["stages"].items()
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def reached(start):
    """The project's files that `start` imports, directly or not, and the outside packages."""
    files, packages, waiting = set(), set(), [start]
    while waiting:
        files.add(path := waiting.pop())
        for module in imports(ROOT / path):
            packages.add(module.partition(".")[0])
            found = Path(module.replace(".", "/") + ".py")
            if (ROOT / found).is_file() and found not in files:
                waiting.append(found)
    return files, packages


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_declares_all_the_code_that_it_imports(name):
    files, _ = reached(Path("stages", f"{name}.py"))
    assert [f for f in files if not any(map(f.is_relative_to, STAGES[name]["deps"]))] == []


@pytest.mark.parametrize("name", sorted(STAGES.keys() - {"report"}))
def test_a_stage_declares_exactly_the_parameters_that_it_reads(name):
    read = set(re.findall(r"params\.(\w+)", (ROOT / "stages" / f"{name}.py").read_text()))
    assert read & Params.model_fields.keys() == set(STAGES[name].get("params", []))


def test_every_parameter_reruns_a_stage_before_the_report():
    declared = {key for n, s in STAGES.items() if n != "report" for key in s.get("params", [])}
    assert declared == Params.model_fields.keys()


@pytest.mark.parametrize("name", ["probe", "finetune", "calibrate", "bundle"])
def test_no_stage_that_trains_fits_or_chooses_sees_held_out_files(name):
    held_out = re.compile(r"test|manifest|census|metrics|^data(/prepared|/logits)?$|\$\{data")
    assert [dep for dep in STAGES[name]["deps"] if held_out.search(dep)] == []


@pytest.mark.parametrize("name", ["prepare", "calibrate", "bundle", "evaluate", "report"])
def test_stages_without_a_network_do_not_import_torch(name):
    assert not reached(Path("stages", f"{name}.py"))[1] & {"torch", "timm"}
