"""Replacing calitune's stages in a project's dvc.yaml, by name.

The file is edited as text, so the user's own stages stay as they were typed. What the user added to
one of calitune's is carried over: a launcher such as torchrun, further keys and dependencies,
options of outputs, and comments.
"""

import copy
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from calitune.core.errors import CalituneError
from calitune.core.paths import REGIMES
from calitune.migrations import projects as released
from calitune.project import round_trip, template
from calitune.project.template import LOCK, PIPELINE

LISTS = ("deps", "params", "outs", "metrics", "plots")
CALL = re.compile(r"-m (?:stages\.|calitune\.stage )(\w+)(?: \$\{\w+\})?")
COMMENT = re.compile(r"(?:^|(?<=\s))#.*", re.MULTILINE)


def replace_stages(text: str) -> tuple[str, list[str]]:
    """The new text of dvc.yaml, and a warning for each stage that is left as it is."""
    ours, mine = round_trip.load(template.pipeline(), PIPELINE), round_trip.load(text, PIPELINE)
    _, our_blocks, our_rest = _blocks(template.pipeline(), ours)
    heading, blocks, rest = _blocks(text, mine)
    old = {name: stage.get("do", stage) for name, stage in mine["stages"].items()}
    old = {name: stage for name, stage in old.items() if _is_ours(name, stage)}
    known = {
        name for stage in ours["stages"].values() for key in LISTS for name in _named(stage, key)
    }

    replaced = dict.fromkeys(old, "")
    for name in old.keys() & our_blocks.keys():
        sources = [name, *(each for each in old if released.MERGED_STAGES.get(each) == name)]
        new = ours["stages"][name]
        stage = _with_edits(new, [old[each] for each in sources], known)
        block = our_blocks[name] if stage == new else _indented(round_trip.dump({name: stage}))
        comments = _own_comments("".join(blocks[each] for each in sources))
        block = _indented("".join(f"{each}\n" for each in comments)) + block.lstrip("\n")
        indent = " " * mine["stages"].lc.key(name)[1]
        replaced[name] = "\n" + textwrap.indent(textwrap.dedent(block), indent)

    generated = released.COMMENTS | set(template.HEADING.splitlines())
    heading = "".join(line for line in heading.splitlines(True) if line.strip() not in generated)
    stages = "".join((blocks | replaced).values()).lstrip("\n")
    lacking = (part for part in our_rest.split("\n\n") if part.split(":")[0].strip() not in mine)
    added = "".join(f"\n{part.strip()}\n" for part in lacking)
    result = template.HEADING + heading + stages + rest + added
    round_trip.load(result, f"the upgraded {PIPELINE}")  # an anchor may have gone with a stage
    warnings = [
        f"the stage {name} runs a command of your own, so it is left as it is. Compare it with "
        f"this release's:{our_blocks[name].rstrip()}"
        for name in blocks
        if name in our_blocks and name not in old
    ]
    return result, warnings


def _blocks(text: str, values: Any) -> tuple[str, dict[str, str], str]:
    """The text before the first stage, each stage's with the comments above it, and the rest."""
    stages, lines = values.get("stages"), (text.rstrip("\n") + "\n").splitlines(True)
    if not isinstance(stages, dict) or not stages or values["stages"].fa.flow_style():
        raise CalituneError(
            f"{PIPELINE} must list its stages below `stages:`, each on its own lines."
        )
    starts = [values["stages"].lc.key(name)[0] for name in stages]
    later = (line for key in values if (line := values.lc.key(key)[0]) > starts[-1])
    starts.append(min(later, default=len(lines)))
    for place in range(len(starts)):
        while lines[starts[place] - 1].strip()[:1] in ("", "#"):
            starts[place] -= 1
    cuts = zip([0, *starts], [*starts, len(lines)], strict=True)
    heading, *blocks, rest = ("".join(lines[start:end]) for start, end in cuts)
    return heading, dict(zip(stages, blocks, strict=True)), rest


def _is_ours(name: str, stage: Any) -> bool:
    is_our_name = released.SCRIPT.fullmatch(f"stages/{name}.py")
    return bool(is_our_name) and name in CALL.findall(str(stage.get("cmd")))


def _with_edits(new: Any, old: Sequence[Any], known: set[str]) -> Any:
    """`new` with the user's additions to the `old` stages, of which the first has its name."""
    stage = copy.deepcopy(new)
    stage.update({key: old[0][key] for key in old[0] if key not in ("desc", *LISTS)})
    commands = stage["cmd"] if isinstance(stage["cmd"], list) else [stage["cmd"]]
    commands = [CALL.sub(r"-m calitune.stage \1", command) for command in commands]
    stage["cmd"] = commands if isinstance(stage["cmd"], list) else commands[0]
    for key in LISTS:
        entries = _named(new, key)
        for name, options in (each for source in old for each in _named(source, key).items()):
            is_own = name not in known and not released.DEPENDENCY.fullmatch(name)
            if is_own or (options and name in entries):
                entries[name] = options
        if entries != _named(new, key) or (key in new and stage != new):  # one on each line
            whole_files = {"params.yaml"} if key == "params" else ()
            stage.pop(key, None)
            stage[key] = [{n: o} if o or n in whole_files else n for n, o in entries.items()]
    return stage


def _named(stage: Any, key: str) -> dict[str, object]:
    """The options of each entry of one of a stage's lists, by the entry's name."""

    def pairs() -> Iterator[tuple[str, object]]:
        for entry in stage.get(key) or []:
            name, options = next(iter(entry.items())) if isinstance(entry, dict) else (entry, None)
            for regime in REGIMES:  # for which a stage of an earlier release ran twice
                yield re.sub(r"\$\{(key|item)\}", regime, name), options

    return dict(pairs())


def _own_comments(block: str) -> list[str]:
    generated = released.COMMENTS | set(COMMENT.findall(template.pipeline()))
    return [each for each in map(str.rstrip, COMMENT.findall(block)) if each not in generated]


def _indented(text: str) -> str:
    return textwrap.indent(text, "  ")


def without_retired_stages(lock: str, pipeline: str) -> str:
    """dvc.lock without the stages that calitune no longer has, which DVC would keep for ever."""
    values, stages = round_trip.load(lock, LOCK), round_trip.load(pipeline, PIPELINE)["stages"]

    def is_retired(name: str) -> bool:
        base, _, regime = name.partition("@")
        if regime:
            return base in ("logits", "calibrate") and "foreach" not in stages.get(base, {})
        return name in released.MERGED_STAGES and name not in stages

    retired = list(filter(is_retired, values.get("stages", {})))
    for name in retired:
        del values["stages"][name]
    return round_trip.dump(values) if retired else lock
