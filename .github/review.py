"""Print, as Markdown, how the workspace differs from a revision: python .github/review.py main

It needs only git and DVC, and runs no stage.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ruamel.yaml import YAML

LOCK = Path("dvc.lock")
ABSENT = ("deleted", "not in cache")  # as every cached output is, in a fresh clone


def output(*command: str) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode:
        sys.exit(f"error: `{' '.join(command)}` failed.")
    return done.stdout.strip()


def as_text(text: str) -> str:
    """Names and values come from the pull request: keep them from being HTML, links or mentions."""
    return re.sub(r"[][\\`*<&~$]", r"\\\g<0>", text).replace("@", "@&#8203;")


def changed_since_run() -> Iterator[tuple[str, str]]:
    """Each stage with something that differs from dvc.lock, not counting files that are absent.

    `dvc repro --dry --allow-missing` would stop at the first stale stage that lacks an input.
    """
    for stage, entries in json.loads(output("dvc", "status", "--json")).items():
        for entry in entries:
            if isinstance(entry, str):  # such as "changed command"
                yield stage, entry
                continue
            for states in entry.values():
                for path, state in states.items():
                    if isinstance(state, dict):  # a file of parameters, key by key
                        yield from ((stage, key) for key in state)
                    elif state not in ABSENT:
                        yield stage, path


def left_behind() -> Iterator[tuple[str, str]]:
    """Each stage with an input that was rebuilt after it ran, which only dvc.lock can show."""
    stages = YAML(typ="safe").load(LOCK)["stages"] if LOCK.exists() else {}
    built = {out["path"]: out.get("md5") for s in stages.values() for out in s.get("outs", [])}
    for name, stage in stages.items():
        for dependency in stage.get("deps", []):
            path = dependency["path"]
            if path in built and built[path] != dependency.get("md5"):
                yield name, path


def staleness() -> str:
    causes: dict[str, set[str]] = {}
    for stage, cause in (*changed_since_run(), *left_behind()):
        causes.setdefault(stage, set()).add(cause)
    if not causes:
        return "The committed metrics are up to date."
    lines = [as_text(f"- {stage}: {', '.join(sorted(what))}") for stage, what in causes.items()]
    return (
        "**The committed metrics are stale.** These changed after their stage last ran:\n\n"
        + "\n".join(lines)
        + "\n\nRun `dvc repro`, then commit `dvc.lock` and `metrics/`."
    )


def diff(kind: str, base: str) -> str:
    table = output("dvc", kind, "diff", "--md", base)
    return as_text(table) if len(table.splitlines()) > 2 else "No change."


def main(revision: str = "main") -> None:
    base = output("git", "rev-parse", "--short", "--verify", revision)
    print(staleness())
    print(f"\n### Metrics\n\n{diff('metrics', base)}")
    print(f"\n### Parameters\n\n{diff('params', base)}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
