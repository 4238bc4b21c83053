"""What dvc.yaml declares against what the stages really use, and the direction of imports."""

import ast
import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from calitune.pipeline.params import Params

ROOT = Path(__file__).parents[2]
PIPELINE = yaml.safe_load((ROOT / "dvc.yaml").read_text())
STAGES = PIPELINE["stages"]
SOURCE = sorted(path.relative_to(ROOT) for path in ROOT.glob("calitune/**/*.py"))
FRAME = Path("calitune/pipeline")
# What a file loads by name, which no import statement shows.
LOADED = {
    Path("calitune/network/backbones/__init__.py"): "calitune/network/backbones/*.py",
    Path("calitune/reporting/page.py"): "calitune/reporting/templates/*",
}
# A package imports only from the rows above its own.
LAYERS = [
    {"core", "version"},
    {"migrations", "proportions"},
    {"dataset", "network", "calibration", "familiarity", "web"},
    {"decisions", "probe"},
    {"bundle", "evaluation", "finetune"},
    {"prediction", "checks"},
    {"reporting"},
    {"pipeline"},
    {"deployment", "planning", "labelling"},
    {"project"},
    {"fitting", "stage"},
    {"cli"},
]
WITHOUT_TORCH = {"core", "migrations", "dataset", "calibration", "familiarity", "decisions"}
WITHOUT_TORCH |= {"bundle", "evaluation", "checks", "reporting", "pipeline"}
HELD_OUT = {f"data/prepared/{name}" for name in ("test", "manifest.csv", "census.json")}
HELD_OUT |= {"data/prepared/contact_sheet.jpg", "${data.source}", "${data.unlabelled}"}


def imports(path, at_import_time=False):
    tree = ast.parse((ROOT / path).read_text(encoding="utf-8"))
    for node in tree.body if at_import_time else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def is_code(path):
    """Not an __init__.py that holds only a docstring."""
    return path.name != "__init__.py" or len(ast.parse((ROOT / path).read_bytes()).body) > 1


def files_of(module):
    stem = module.replace(".", "/")
    candidates = [Path(f"{stem}.py"), Path(stem, "__init__.py")]
    return [path for path in candidates if module != "calitune" and path in SOURCE]


def code_used_by(stage):
    """The frame checks all of params.yaml, but only the sections that a stage reads can matter."""
    declared = STAGES[stage].get("params", [])
    names = Params.model_fields if {"params.yaml": None} in declared else declared
    sections = [Params.model_fields[name].annotation.__module__ for name in names]
    waiting = [Path("stages", f"{stage}.py"), *(path for m in sections for path in files_of(m))]
    used = set()
    while waiting:
        if (path := waiting.pop()) in used:
            continue
        used.add(path)
        if path in LOADED:
            waiting += [found.relative_to(ROOT) for found in ROOT.glob(LOADED[path])]
        if path.suffix == ".py":
            found = [file for module in imports(path) for file in files_of(module)]
            if path.parent == FRAME:
                found = [file for file in found if package_of(file.parts) in ("core", FRAME.name)]
            waiting += found
    return set(filter(is_code, used))


def files_under(dependency):
    below = (path for path in (ROOT / dependency).rglob("*") if path.is_file())
    files = {path.relative_to(ROOT) for path in below if "__pycache__" not in path.parts}
    return set(filter(is_code, files or {Path(dependency)}))


def code_dependencies(stage):
    return [dep for dep in STAGES[stage]["deps"] if dep.startswith(("calitune", "stages/"))]


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_declares_all_the_code_that_it_uses_and_no_idle_folder(name):
    used, declared = code_used_by(name), {d: files_under(d) for d in code_dependencies(name)}
    assert sorted(used.difference(*declared.values())) == []
    assert [dep for dep, files in declared.items() if not files & used] == []


@pytest.mark.parametrize("name", ["prepare", "probe", "finetune", "logits"])
def test_the_report_the_tools_and_the_decisions_retrain_nothing(name):
    own = {"core", "pipeline", "answers.py", "dataset", "network", "probe", "finetune"}
    assert {Path(dep).parts[-1] for dep in code_dependencies(name)} <= own | {f"{name}.py"}


def outputs_of(stage):
    entries = [*stage["outs"], *stage.get("metrics", []), *stage.get("plots", [])]
    return {next(iter(entry)) if isinstance(entry, dict) else entry for entry in entries}


def test_the_seven_stages_are_listed_in_an_order_in_which_fit_can_run_them():
    seven = ["prepare", "probe", "finetune", "logits", "calibrate", "evaluate", "report"]
    assert list(STAGES) == ["example", *seven]
    needed = set()
    for name, stage in STAGES.items():
        assert not needed & outputs_of(stage), name
        needed |= set(stage["deps"])


def test_importing_the_scripts_runs_no_stage_and_loads_no_torch(tmp_path):
    modules = ", ".join(f"stages.{name}" for name in STAGES)
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", sorted(STAGES.keys() - {"report"}))
def test_a_stage_declares_exactly_the_parameters_that_it_reads(name):
    read = set(re.findall(r"params\.(\w+)", (ROOT / "stages" / f"{name}.py").read_text()))
    assert read & Params.model_fields.keys() == set(STAGES[name].get("params", []))


def test_every_parameter_reruns_a_stage_before_the_report():
    declared = {key for n, s in STAGES.items() if n != "report" for key in s.get("params", [])}
    assert declared == Params.model_fields.keys()


def stages_that_see_held_out_files(stages):
    """Directly, through a folder above or below one, or through another stage's output."""
    tainted, reached = set(map(Path, HELD_OUT)), set()
    for name, stage in stages.items():  # in the order in which they run
        pairs = [(Path(dep), file) for dep in stage["deps"] for file in tainted]
        if name != "prepare" and any(a.is_relative_to(b) or b.is_relative_to(a) for a, b in pairs):
            reached.add(name)
            tainted |= set(map(Path, outputs_of(stage)))
    return reached


def test_no_held_out_file_reaches_a_stage_that_trains_fits_or_chooses():
    assert stages_that_see_held_out_files(STAGES) == {"logits", "evaluate", "report"}
    clean = {f"data/prepared/{name}" for name in ("train", "val", "unlabelled", "dataset.json")}
    assert outputs_of(STAGES["prepare"]) - HELD_OUT == clean


@pytest.mark.parametrize("leak", ["data/logits/probe/heatmaps.npz", "data/features", "data"])
def test_the_search_for_held_out_files_follows_other_stages_and_folders(leak):
    stages = copy.deepcopy(STAGES)
    stages["calibrate"]["deps"].append(leak)
    assert "calibrate" in stages_that_see_held_out_files(stages)


def package_of(parts):
    return parts[1].removesuffix(".py")


def test_imports_run_one_way():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    upwards = []
    for path in (path for path in SOURCE if package_of(path.parts) != "__init__"):
        own = package_of(path.parts)
        for parts in (module.split(".") for module in imports(path)):
            other = package_of(parts) if parts[0] == "calitune" and parts[1:] else own
            if parts[0] == "stages" or (other != own and depth[other] >= depth[own]):
                upwards.append(f"{path} imports {'.'.join(parts)}")
    assert upwards == []


@pytest.mark.parametrize("package", sorted(WITHOUT_TORCH))
def test_packages_without_a_network_load_no_torch(package):
    waiting, loaded = [path for path in SOURCE if package_of(path.parts) == package], set()
    assert waiting
    while waiting:
        new = set(imports(waiting.pop(), at_import_time=True)) - loaded
        loaded |= new
        waiting += [file for module in new for file in files_of(module)]
    assert not {module for module in loaded if module.startswith(("torch", "timm"))}


def test_only_commands_print_and_no_signature_has_an_untyped_dict():
    faults = []
    for path in SOURCE:
        may_print = package_of(path.parts) == "cli" or path.name == "errors.py"
        for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "print" and not may_print:
                faults.append(f"{path}:{node.lineno} prints")
            if isinstance(node, ast.Subscript) and ast.unparse(node).endswith("[str, Any]"):
                faults.append(f"{path}:{node.lineno} has {ast.unparse(node)}")
    assert faults == []
