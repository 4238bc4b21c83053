"""Comments and a user's edits survive a release's changes to dvc.yaml and params.yaml."""

import pytest
from calitune.project.documents import Document
from calitune.project.merge import merge_pipelines
from hypothesis import given, settings
from hypothesis import strategies as st

from calitune import CalituneError
from calitune.core import paths
from calitune.pipeline.params import read_yaml
from calitune.project import parameters, template

BASE = """\
# Old heading
stages:
  fit:
    cmd: python -m stages.fit
    deps:
      - old.txt
      - kept.txt
    outs:
      - model
      - gone.json

  draw:
    cmd: python -m stages.draw
"""
NEW = """\
# New heading
stages:
  fit:
    cmd: python -m stages.fit all
    deps:
      - kept.txt
      - new.txt
    outs:
      - model

  check:
    cmd: python -m stages.check

  draw:
    cmd: python -m stages.draw twice

artifacts:
  model:
    path: model
"""
OWN_STAGE = """
  # Mine
  publish:
    cmd: |
      echo '# no comment'

      echo done
    deps: [model, "a #1"]  # both
"""


def merge(*texts):
    mine, base, new = (Document.parse(text, "dvc.yaml") for text in texts)
    return merge_pipelines(base, mine, new)


def merged(mine, base=BASE, new=NEW):
    return merge(mine, base, new)[0].text()


@pytest.mark.parametrize("name", ["dvc.yaml", "params.yaml"])
def test_the_template_is_put_together_as_it_was(name):
    text = (paths.TEMPLATE / name).read_text(encoding="utf-8")
    assert Document.parse(text, name).text() == text


def test_an_unedited_pipeline_becomes_the_new_one():
    assert merged(BASE) == NEW


def test_edits_are_carried_over():
    def edited(text):
        text = text.replace("python -m stages.fit", "torchrun --nproc-per-node 2 -m stages.fit")
        text = text.replace("      - kept.txt\n", "      # why\n      - kept.txt  # because\n")
        text = text.replace("    outs:\n", "      - extra.txt\n    outs:\n")
        return text.replace("      - model\n", "      - model:\n          push: false\n")

    expected = edited(NEW).replace("\nartifacts:", OWN_STAGE + "\nartifacts:") + "# The end\n"
    assert merged(edited(BASE) + OWN_STAGE + "# The end\n") == expected
    assert merged(expected, base=NEW) == expected


def test_edits_follow_a_list_into_brackets_and_later_releases():
    start = "stages:\n  a:\n    deps:"
    base = f"{start}\n      - data\n      - old\n"
    new = f"{start} [data,\n           pins/core]\n"
    names = [f"a/long/name/{number}/${{key}}.csv" for number in range(6)]
    mine = base + "      # why\n      - own  # because\n" + "".join(f"      - {n}\n" for n in names)
    result = merged(mine, base, new)
    assert read_yaml(result)["stages"]["a"]["deps"] == ["data", "pins/core", "own", *names]
    assert result.startswith(f"{new[:-2]},\n           # why\n           own, ")
    assert result.count("# because") == 1 and max(map(len, result.splitlines())) <= 100
    assert merged(result, new, new) == result
    assert merged(new, new, f"{start} [data, pins/core]\n") == f"{start} [data, pins/core]\n"
    address = "https://example.org/labels?version=2"
    assert f"- {address}\n" in merged(f"{base}      - {address}\n", base, new)


def test_a_removed_stage_stays_removed_and_a_removed_entry_leaves_its_comment():
    mine = BASE.partition("  draw:")[0].replace("old.txt", "old.txt  # mine")
    assert "draw" not in merged(mine) and "    # mine\n    deps:" in merged(mine)


def test_options_on_an_entry_that_the_release_removes_are_named():
    def with_option(text, name):
        return text.replace(f"- {name}\n", f"- {name}:\n          push: false\n")

    mine = with_option(with_option(BASE, "gone.json"), "model")
    result, [warning] = merge(mine, BASE, NEW)
    assert result.text() == with_option(NEW, "model")
    assert "gone.json from stages.fit.outs" in warning and '{"push": false}' in warning
    assert merge(mine, mine, NEW)[1] == []  # the old release wrote them itself


def test_edits_follow_a_foreach_that_becomes_a_mapping():
    base = "stages:\n  a:\n    foreach: [x]\n    do:\n      deps:\n        - in/${item}\n"
    new = base.replace("[x]", "{x: {}}").replace("item", "key")
    assert merged(base + "        - mine/${item}\n", base, new) == new + "        - mine/${key}\n"


@pytest.mark.parametrize(
    ("mine", "message"),
    [
        (BASE + "  check:\n    cmd: mine\n", r"stages\.check .* Rename yours"),
        (BASE.replace("python -m stages.fit", "sh fit.sh"), r"stages\.fit\.cmd .* Take your"),
        (BASE + "\t- x", "not valid YAML"),
    ],
)
def test_what_cannot_be_merged_is_named(mine, message):
    with pytest.raises(CalituneError, match=message):
        merged(mine)


@settings(max_examples=25)
@given(st.dictionaries(st.integers(0, 13), st.booleans()))
def test_a_comment_on_any_line_is_kept_and_changes_no_value(is_beside):
    lines = BASE.splitlines()
    for number, beside in is_beside.items():
        if 0 < number < len(lines):
            note, line = f"# note {number}.", lines[number]
            lines[number] = f"{line} {note}" if beside else f"{note}\n{line}"
    mine = "\n".join(lines)
    result = merged(mine)
    assert read_yaml(result) == read_yaml(NEW)
    assert [result.count(f"note {n}.") for n in is_beside] == [
        mine.count(f"note {n}.") for n in is_beside
    ]


def test_new_parameters_keep_the_old_behaviour_and_old_values_keep_their_meaning():
    text = (
        "# Mine\ndata:\n    label_column: no # odd\n    table: '01'\nfinetune: {base_lr: 1e-05}\n"
    )
    completed, added = parameters.complete(Document.parse(text, "params.yaml"), ["data.held_out"])
    values = read_yaml(completed.text())
    assert (values["data"]["label_column"], values["data"]["table"]) == ("no", "01")
    assert values["finetune"]["base_lr"] == 1e-5
    assert (values["model"]["features"], values["data"]["folds"]) == ("last", 0)
    assert added["data.held_out"] == "stable"  # left out by the user, so it was at its default
    assert all(part in completed.text() for part in ("# Mine\n", "# odd\n", "# cross-validate"))


def test_each_new_parameter_has_a_value_for_old_projects():
    released = template.Generated.parse("").parameters
    decided = {*released, *parameters.OLD_BEHAVIOUR, *parameters.HARMLESS_DEFAULTS}
    undecided = set(template.parameter_names(template.parameters())) - decided
    assert not undecided, "add these to a table in calitune/project/parameters.py"
