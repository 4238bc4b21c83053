"""The source and the table of kinds agree."""

import ast
import re
from pathlib import Path

from calitune.core.records import Finding
from calitune.reporting.findings import ACTIONS, KINDS, NEW_THRESHOLDS, needing_action
from calitune.reporting.terminal import details_text

ROOT = Path(__file__).parents[2]


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def codes_raised(module):
    """A code is written in the call, or is a constant, or is a key that the function loops over."""
    constants = {
        ast.unparse(node.targets[0]): node.value
        for node in module.body
        if isinstance(node, ast.Assign)
    }
    for function in nodes(module, ast.FunctionDef):
        for call in nodes(function, ast.Call):
            if ast.unparse(call.func) != "Finding":
                continue
            written = [constants.get(ast.unparse(call.args[0]), call.args[0])]
            if not isinstance(written[0], ast.Constant):
                written = [key for table in nodes(function, ast.Dict) for key in table.keys]
                items = nodes(function, ast.Subscript)
                written += [item.slice for item in items if isinstance(item.ctx, ast.Store)]
            codes = [node.value for node in written if isinstance(node, ast.Constant)]
            codes = [code for code in codes if "." not in code]  # a dotted key is a parameter
            assert codes, f"cannot tell which code {function.name} raises"
            yield from codes


def test_the_table_has_the_codes_that_the_source_raises():
    modules = (ast.parse(path.read_bytes()) for path in (ROOT / "calitune").rglob("*.py"))
    assert {code for module in modules for code in codes_raised(module)} == set(KINDS)


def test_the_most_severe_come_first_and_information_calls_for_nothing(alone):
    codes = ["of_a_later_release", "small_held_out", "class_absent", "mask_like"]
    findings = [Finding(code, None, "text") for code in codes]
    actions = [finding.code for finding in needing_action(alone.evaluation, findings)]
    assert actions == ["mask_like", "class_absent", "of_a_later_release"]
    printed = re.findall(r"- (\w+): text", details_text(alone.evaluation, findings))
    assert printed == ["small_held_out", *actions]


def test_a_calibration_that_hurt_calls_for_action_only_if_significantly(alone):
    evaluation, hurt = alone.evaluation, [Finding("calibration_hurt", None, "text")]
    model = evaluation.regimes[evaluation.bundled]
    for verdict, actions in {"cannot tell": [], "worse": hurt}.items():
        comparison = model.test.calibration_verdict.replace(verdict=verdict)
        changed = model.replace(test=model.test.replace(calibration_verdict=comparison))
        regimes = evaluation.regimes | {evaluation.bundled: changed}
        assert needing_action(evaluation.replace(regimes=regimes), hurt) == actions


def test_actions_are_for_kinds_that_call_for_one():
    assert all(KINDS[code].severity != "information" for code in {*ACTIONS, *NEW_THRESHOLDS})
