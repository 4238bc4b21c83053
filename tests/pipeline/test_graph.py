"""What dvc.yaml declares against what the stages really use, and the direction of imports."""

import ast
import re
from pathlib import Path

import pytest
import yaml

from calitune.pipeline.params import Params

ROOT = Path(__file__).parents[2]
PIPELINE = yaml.safe_load((ROOT / "dvc.yaml").read_text())
STAGES = {name: entry.get("do", entry) for name, entry in PIPELINE["stages"].items()}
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
    {"dataset", "calibration", "network", "web"},
    {"probe", "evaluation", "prediction"},
    {"finetune"},
    {"checks"},
    {"pipeline"},
    {"reporting"},
    {"deployment", "planning", "labelling"},
    {"project"},
    {"fitting"},
    {"cli"},
]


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
    own = {"core", "pipeline", "dataset", "network", "probe", "finetune", f"{name}.py"}
    assert {Path(dep).name for dep in code_dependencies(name)} <= own


def test_stages_are_listed_in_the_order_in_which_fit_can_run_them():
    def paths(entries):
        names = (next(iter(entry)) if isinstance(entry, dict) else entry for entry in entries)
        return {n.replace("${key}", regime) for n in names for regime in ("probe", "finetune")}

    needed = set()
    for name, stage in STAGES.items():
        assert not needed & paths(stage["outs"]), name
        needed |= paths(stage["deps"])


@pytest.mark.parametrize("name", sorted(STAGES.keys() - {"report"}))
def test_a_stage_declares_exactly_the_parameters_that_it_reads(name):
    read = set(re.findall(r"params\.(\w+)", (ROOT / "stages" / f"{name}.py").read_text()))
    assert read & Params.model_fields.keys() == set(STAGES[name].get("params", []))


def test_every_parameter_reruns_a_stage_before_the_report():
    declared = {key for n, s in STAGES.items() if n != "report" for key in s.get("params", [])}
    assert declared == Params.model_fields.keys()


@pytest.mark.parametrize("name", ["probe", "audit", "finetune", "diagnose", "calibrate", "bundle"])
def test_no_stage_that_trains_fits_or_chooses_sees_held_out_files(name):
    held_out = re.compile(
        r"test|manifest|census|contact|copies|metrics|^data(/\w+(/(probe|finetune))?)?$|\$\{data"
    )
    items = PIPELINE["stages"][name].get("foreach", {}).values()
    deps = [*STAGES[name]["deps"], *(path for item in items for path in item.values())]
    assert [dep for dep in deps if held_out.search(dep)] == []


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


@pytest.mark.parametrize(
    "package", ["core", "pipeline", "dataset", "calibration", "evaluation", "checks", "reporting"]
)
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
