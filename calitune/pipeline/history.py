"""What a run says of git's history: its commit, and the images that a committed run had.

No model or figure depends on it.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from calitune.core import git, paths
from calitune.core.dataset import SPLITS
from calitune.core.digests import short_digests
from calitune.core.errors import abridge
from calitune.core.workspace import Workspace


def missing_images(workspace: Workspace) -> str:
    """A line on the labelled pictures that the last commit, or either side of a merge, had."""
    if not last_commit(workspace):
        return ""
    splits = [workspace.split(name) for name in SPLITS]
    present = {digest for split in splits for digest in short_digests(split.rows["content"])}
    is_merge = git.ask(workspace.original, "rev-parse", "--verify", "--quiet", "HEAD^2")
    for revision in ("MERGE_HEAD", *(("HEAD^2", "HEAD^1") if is_merge else ()), "HEAD"):
        text = git.committed(workspace.original, paths.IMAGES.as_posix(), revision)
        rows = csv.DictReader(io.StringIO(text))
        gone = Counter(row["label"] for row in rows if row.get("picture") not in present)
        if gone:
            ids = {id for split in splits for id in split.ids}
            names = abridge(
                (id for id in _committed_ids(workspace.original, revision) if id not in ids), 5
            )
            classes = abridge(f"{count:,} of {label!r}" for label, count in gone.items() if label)
            return (
                f"warning: {gone.total():,} labelled images that the run of {revision} had are "
                f"missing here: {'; '.join(filter(None, [classes, names]))}. Unless you removed "
                "them or left them out, fetch them from whoever added them, and run again."
            )
    return ""


def last_commit(workspace: Workspace) -> str:
    """The commit that a project's run starts from; "" where there is none."""
    return git.ask(Path(), "rev-parse", "--short", "HEAD").strip() if workspace.is_project else ""


def _committed_ids(folder: Path, revision: str) -> Iterable[str]:
    """Git has no file's name. That run's manifest has them, if it is in DVC's cache."""
    import dvc.api  # slow to import
    from dvc.exceptions import DvcException

    # DVC turns to the default remote for what its cache lacks, so that becomes a local folder.
    offline = {"core": {"remote": "offline"}, "remote": {"offline": {"url": str(folder.resolve())}}}
    commit = git.ask(folder, "rev-parse", revision).strip()
    with suppress(DvcException, OSError, ValueError):
        text = dvc.api.read(
            paths.MANIFEST.as_posix(),
            str(folder.resolve()),
            commit,
            config=offline,
            encoding="utf-8-sig",
        )
        return [row["id"] for row in csv.DictReader(io.StringIO(text))]
    return []
