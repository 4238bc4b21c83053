"""Every kind of finding can be stored and worded, and findings are ranked by severity."""

import json
import re
from importlib import import_module
from itertools import product
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

import pytest
from pydantic import JsonValue

from calitune.core.callers import SiteCaller, advising
from calitune.core.facts import AnyFacts, Facts, Worded
from calitune.core.records import Record, read, write
from calitune.core.shape import Shape
from calitune.dataset.facts import NearDuplicates
from calitune.evaluation.stored import Proportion
from calitune.reporting.answer import answer_of
from calitune.reporting.findings import KINDS, for_git, message_of, needing_action
from calitune.reporting.terminal import details_text
from tests.reporting.conftest import with_code

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    bool: [True, False],
    int: [3],
    float: [0.5],
    str: ["accuracy"],  # which is also the name of a target
    NoneType: [None],
    JsonValue: [0.5],
    Shape: [Shape(64, 32)],
    Proportion: [Proportion(count=1, rows=2, value=0.5, interval=(0.1, 0.9))],
}


def subclasses(parent):
    return [each for child in parent.__subclasses__() for each in (child, *subclasses(child))]


def classes_of_facts():
    """From the source, so that one which reporting/ never imports is found too."""
    for path in (ROOT / "calitune").rglob("*.py"):
        if re.search(r"^\s*class \w+\(.*\bFacts\b", path.read_text("utf-8"), re.MULTILINE):
            import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    ours = {each for each in subclasses(Facts) if each.__module__.startswith("calitune.")}
    return sorted(ours - {Worded}, key=lambda each: each.own_code())


def examples_of(annotation):
    """Values of a type: every combination of its Literals, booleans and Nones, however nested."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if annotation in EXAMPLES:
        return EXAMPLES[annotation]
    if origin is Literal:
        return list(parts)
    if origin in (Union, UnionType):
        return [value for part in parts for value in examples_of(part)]
    if origin is tuple:
        return list(product(*map(examples_of, parts)))
    if origin is list:
        return [*([value] for value in examples_of(*parts)), []]
    if origin is dict:
        return [{key: value} for key, value in product(*map(examples_of, parts))]
    assert issubclass(annotation, Record), f"add an example of {annotation}"
    fields = {name: field.annotation for name, field in annotation.model_fields.items()}
    fields.pop("code", None)
    combinations = product(*map(examples_of, fields.values()))
    return [annotation(**dict(zip(fields, values, strict=True))) for values in combinations]


def can_occur(found):
    """Self-training has both its scores unless an obstacle stopped it. A move names its class."""
    if found.code == "held_out_moved":
        return all(move.label or move.cause != "untrained class" for move in found.moves)
    return found.code != "self_training" or found.obstacle or (found.before and found.after)


@pytest.mark.parametrize("facts", classes_of_facts(), ids=lambda facts: facts.own_code())
def test_every_variant_of_facts_has_a_kind_survives_json_and_is_worded(facts, tmp_path):
    assert facts.own_code() in KINDS
    examples = list(filter(can_occur, examples_of(facts)))
    write(tmp_path / "facts.json", examples)
    loaded = read(list[AnyFacts], tmp_path / "facts.json")
    assert loaded == examples and {type(found) for found in loaded} == {facts}
    for found in loaded:
        message = message_of(found)
        assert message and not re.search(r"\bNone\b|\{\w+\}", message)


def test_every_kind_has_one_class_of_facts_that_the_source_raises():
    assert [facts.own_code() for facts in classes_of_facts()] == sorted(KINDS)
    source = "".join(path.read_text("utf-8") for path in (ROOT / "calitune").rglob("*.py"))
    called = set(re.findall(r"(?<!class )\b(\w+)\(", source))
    assert {facts.__name__ for facts in classes_of_facts()} <= called


def test_the_most_severe_come_first_and_information_calls_for_nothing(alone):
    codes = ["of_another_release", "small_held_out", "class_absent", "mask_like"]
    findings = [with_code(code) for code in codes]
    actions = [finding.code for finding in needing_action(alone.evaluation, findings)]
    assert actions == ["mask_like", "class_absent", "of_another_release"]
    assert re.findall(r"- (\w+): text", details_text(alone.evaluation, findings)) == actions
    with advising(SiteCaller(Path(), Path())):  # with no report to list the others
        printed = re.findall(r"- (\w+): text", details_text(alone.evaluation, findings))
    assert printed == ["small_held_out", *actions]


def test_a_finding_of_an_unknown_code_gets_a_step(alone):
    unknown = with_code("of_another_release")
    assert unknown in [step.finding for step in answer_of(alone.evaluation, [unknown]).steps]


def test_a_calibration_that_hurt_calls_for_action_only_if_significantly(alone):
    evaluation, hurt = alone.evaluation, [with_code("calibration_hurt")]
    model = evaluation.regimes[evaluation.bundled]
    for verdict, actions in {"cannot tell": [], "worse": hurt}.items():
        comparison = model.test.calibration_verdict.replace(verdict=verdict)
        changed = model.replace(test=model.test.replace(calibration_verdict=comparison))
        regimes = evaluation.regimes | {evaluation.bundled: changed}
        assert needing_action(evaluation.replace(regimes=regimes), hurt) == actions


def test_a_few_look_alikes_in_two_splits_call_for_no_action(alone):
    few, many = (NearDuplicates(groups=[["a", "b"]], judged=n, total=100) for n in (2, 3))
    assert needing_action(alone.evaluation, [few, many]) == [many]


def test_only_kinds_that_call_for_action_have_a_step():
    information = [kind for kind in KINDS.values() if kind.severity == "information"]
    assert information and not any(kind.step or kind.recalibrating_helps for kind in information)


@pytest.mark.parametrize("facts", classes_of_facts(), ids=lambda facts: facts.own_code())
def test_git_gets_no_name_of_a_file_or_group(facts):
    """Any field of text counts as such a name, unless it is listed here as holding none."""
    public = {"regime", "layout", "column", "columns", "label", "labels", "placeholder", "fault"}
    public |= {"missed", "weakest_label", "rows", "counts", "misspelt", "gaps", "advice", "stage"}
    public |= {"more_by_class"}
    public |= {"table"} if facts.own_code() == "suspect_labels" else set()  # our own file
    public |= {"classes"} if facts.own_code() != "ambiguous_layout" else set()
    for found in filter(can_occur, examples_of(facts)):
        if any(move.cause == "untrained class" for move in getattr(found, "moves", [])):
            continue  # whose `label` is a class
        secret = found.model_dump_json(exclude=public).replace('accuracy"', 'Smith"')
        secret = json.loads(
            secret.replace("_Smith", "_accuracy").replace('"Smith":0.5', '"accuracy":0.5')
        )
        [finding] = for_git([found.replace(**secret)])
        assert "Smith" not in finding.message
