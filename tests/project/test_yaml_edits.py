"""What `upgrade` keeps of a user's dvc.yaml and params.yaml."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calitune import CalituneError
from calitune.core import paths
from calitune.pipeline.params import read_yaml
from calitune.project import parameters, round_trip, template
from calitune.project.stages import replace_stages, without_retired_stages

OLD = """\
stages:
  finetune:
    cmd: python -m stages.finetune
    deps:
      - stages/finetune.py
      - pins/core
    outs:
      - models/finetune/model
  logits:
    foreach: [probe, finetune]
    do:
      cmd: python -m stages.logits ${item}
      outs:
        - data/logits/${item}/test.npz
  calibrate:
    cmd: python -m stages.calibrate
  bundle:
    cmd: python -m stages.bundle
    outs:
      - models/bundle
"""
OWN_STAGE = """\
  # For the lab's wiki
  count:
    cmd:   python -m stages.count   # as typed
    deps: [ models/bundle ]
"""
NEW = read_yaml(template.pipeline())["stages"]


def stages_after(text):
    new, warnings = replace_stages(text)
    assert warnings == [] and read_yaml(replace_stages(new)[0]) == read_yaml(new)
    return read_yaml(new)["stages"]


def test_the_template_of_the_parameters_is_written_as_it_was_read():
    assert round_trip.dump(template.parameters()) == (paths.TEMPLATE / paths.PARAMS).read_text()


def test_unedited_stages_become_todays_and_removed_ones_stay_removed():
    assert stages_after(OLD) == {name: NEW[name] for name in ("finetune", "logits", "calibrate")}


@pytest.mark.parametrize("indent", ["", "  "])
def test_a_stage_of_the_users_stays_as_it_was_typed(indent):
    def indented(text):
        return text.replace("\n  ", f"\n  {indent}")

    own = indented(f"\n{OWN_STAGE}")
    new, _ = replace_stages(
        indented(OLD).replace(f"\n{indent}  logits:", f"{own}{indent}  logits:")
    )
    assert own in new
    assert list(read_yaml(new)["stages"]) == ["finetune", "count", "logits", "calibrate"]


def test_a_launcher_further_keys_and_dependencies_are_carried_over():
    mine = OLD.replace(
        "python -m stages.finetune", "torchrun --nproc-per-node 2 -m stages.finetune"
    )
    mine = mine.replace("    deps:\n", "    frozen: true\n    deps:\n      - notes.txt\n")
    assert stages_after(mine)["finetune"] == NEW["finetune"] | {
        "cmd": "torchrun --nproc-per-node 2 -m calitune.stage finetune",
        "frozen": True,
        "deps": [*NEW["finetune"]["deps"], "notes.txt"],
    }


def test_an_output_that_must_not_be_pushed_keeps_that_option_in_its_new_stage():
    mine = OLD.replace("test.npz\n", "test.npz: {push: false}\n")
    stages = stages_after(mine.replace("models/bundle\n", "models/bundle: {push: false}\n"))
    private = [
        next(iter(out))
        for stage in stages.values()
        for out in stage["outs"]
        if isinstance(out, dict) and next(iter(out.values())) == {"push": False}
    ]
    assert private == [*(f"data/logits/{r}/test.npz" for r in paths.REGIMES), "models/bundle"]


def test_a_stage_of_our_name_with_the_users_own_command_is_left_and_named():
    new, [warning] = replace_stages(OLD.replace("python -m stages.finetune", "sh train.sh"))
    assert read_yaml(new)["stages"]["finetune"]["cmd"] == "sh train.sh"
    assert "python -m calitune.stage finetune" in warning


@pytest.mark.parametrize(
    ("mine", "message"), [(OLD + "\t- x", "not valid YAML"), ("stages: {a: {cmd: b}}", "own lines")]
)
def test_a_pipeline_that_cannot_be_edited_is_refused(mine, message):
    with pytest.raises(CalituneError, match=message):
        replace_stages(mine)


@settings(max_examples=15)
@given(st.dictionaries(st.integers(0, len(OLD.splitlines()) - 1), st.booleans()))
def test_a_comment_on_any_line_is_kept_once_and_changes_no_value(is_beside):
    lines = OLD.splitlines()
    for number, beside in is_beside.items():
        note, line = f"# note {number}.", lines[number]
        lines[number] = f"{line} {note}" if beside else f"{note}\n{line}"
    new, _ = replace_stages("\n".join(lines))
    assert read_yaml(new) == read_yaml(replace_stages(OLD)[0])
    assert [new.count(f"note {number}.") for number in is_beside] == [1] * len(is_beside)


def test_the_lock_file_forgets_only_the_stages_that_are_gone():
    names = ["probe", "logits@probe", "bundle", "audit", "mine@probe"]
    lock = "stages:\n" + "".join(f"  {name}: {{cmd: x}}\n" for name in names)
    pruned = without_retired_stages(lock, "stages:\n  audit: {cmd: my own}\n")
    assert list(read_yaml(pruned)["stages"]) == ["probe", "audit", "mine@probe"]


def test_new_parameters_take_the_kept_values_and_old_ones_keep_their_meaning_and_comments():
    text = "# Mine\ndata:\n    label_column: no # odd\n    table: '01'\n\n# Rates\n"
    mine = round_trip.load(text + "finetune: {base_lr: 1e-05}\n", "params.yaml")
    added = parameters.complete(mine, {"data.folds": 0, "data.table": None})
    completed = round_trip.dump(mine)
    values = read_yaml(completed)
    assert (values["data"]["label_column"], values["data"]["table"]) == ("no", "01")
    assert values["finetune"]["base_lr"] == 1e-5
    assert (values["data"]["folds"], added["data.held_out"]) == (0, "stable")
    for part in ("# Mine\n", "# odd\n", "\n\n# Rates\nfinetune:", "# cross-validate"):
        assert part in completed
