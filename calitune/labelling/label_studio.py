"""Picks as Label Studio's tasks, and its export as answers.

A task holds its picture, so Label Studio needs no access to the files, and shows DICOM and deep
TIFF through the project's window.
"""

import io
from base64 import b64encode
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import pandas as pd
from PIL import Image

from calitune.core.errors import CalituneError, abridge
from calitune.core.files import read_json, write_json, write_text
from calitune.core.task import JOINER, TaskName
from calitune.dataset.corrections import CANNOT_TELL, CHOSEN, COLUMNS, PICKED, PICTURE, RANDOM
from calitune.dataset.entries import tidy
from calitune.dataset.tasks import NO_LABEL
from calitune.labelling.session import Pick, Session

ID = "calitune_id"  # not `id`, which an export gives to the task's number
IMAGE, CHOICES, TYPED = "image", "label", "calitune_new_class"
SIDE = 768  # pixels, of the longer side


def write_tasks(session: Session, picks: Sequence[Pick], path: Path, config: Path) -> None:
    """Write the tasks to `path`, and their labelling config to `config`."""
    write_text(config, _config(session))
    write_json(path, [_task(session, pick) for pick in picks])


def _config(session: Session) -> str:
    is_multi = session.task_name == "multi"
    view = Element("View")
    SubElement(view, "Image", name=IMAGE, value=f"${IMAGE}", zoom="true", zoomControl="true")
    choice = "multiple" if is_multi else "single"
    choices = SubElement(
        view, "Choices", name=CHOICES, toName=IMAGE, choice=choice, showInline="true"
    )
    for name in [*session.classes, *([NO_LABEL] if is_multi else []), CANNOT_TELL]:
        SubElement(choices, "Choice", value=name)
    prompt = "One more label" if is_multi else "Another class, in place of those above"
    SubElement(view, "TextArea", name=TYPED, toName=IMAGE, placeholder=prompt, rows="1")
    indent(view)
    return tostring(view, encoding="unicode") + "\n"


def _task(session: Session, pick: Pick) -> dict[str, object]:
    file = io.BytesIO()
    Image.fromarray(session.picture(pick.id, SIDE)).save(file, "JPEG", quality=92)
    data = {
        ID: pick.id,
        PICKED: RANDOM if pick.is_random else CHOSEN,
        PICTURE: session.file.picture(pick.id),
        IMAGE: f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}",
    }
    if pick.suggested is None:
        return {"data": data}
    value = {"choices": session.labels_in(pick.suggested) or [NO_LABEL]}
    result = {"from_name": CHOICES, "to_name": IMAGE, "type": "choices", "value": value}
    return {"data": data, "predictions": [{"model_version": "calitune", "result": [result]}]}


def read_export(path: Path, task_name: TaskName) -> tuple[pd.DataFrame, list[str]]:
    """The answers as a table of corrections, and what was passed over. Predictions are not read."""
    cells: dict[str, set[str]] = {}
    about = {}
    try:
        for task in read_json(path):
            data = task.get("data", task)
            given = (_cell(ticked, typed, task_name) for ticked, typed in _annotations(task))
            cells.setdefault(data[ID], set()).update(filter(None, given))
            about[data[ID]] = data.get(PICKED, ""), data.get(PICTURE, "")
    except (AttributeError, KeyError, TypeError):
        raise CalituneError(
            f"{path} is not Label Studio's JSON export of tasks that `calitune next` wrote."
        ) from None

    notes = []
    if open_ids := [id for id, given in cells.items() if not given]:
        notes.append(f"Tasks with no answer: {abridge(open_ids, 3)}.")
    if disputed := [id for id, given in cells.items() if len(given) > 1]:
        notes.append(
            f"These tasks' answers disagree, and are not recorded: {abridge(disputed, 5)}. "
            "Settle them in Label Studio, and export again."
        )
    if not any(len(given) == 1 for given in cells.values()):
        raise CalituneError(" ".join([f"{path} has no answer to record.", *notes]))
    rows = [(id, min(given) if len(given) == 1 else "", *about[id]) for id, given in cells.items()]
    table = pd.DataFrame(rows, range(1, len(rows) + 1), [*COLUMNS, PICKED, PICTURE])
    table.attrs["name"] = str(path)
    return table, notes


def _annotations(task: Any) -> Iterator[tuple[list[str], list[str]]]:
    """What each person ticked, and what they typed. Drafts and skipped tasks give nothing."""
    is_flat = "data" not in task  # the form JSON-MIN, which has one entry per annotation
    for annotation in [task] if is_flat else task.get("annotations") or []:
        if not (annotation.get("was_cancelled") or annotation.get("skipped")):
            results = annotation.get("result") or []
            values = task if is_flat else {r.get("from_name"): r.get("value") for r in results}
            yield _texts(values.get(CHOICES)), _texts(values.get(TYPED))


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = value.get("choices", value.get("text"))
    return list(filter(None, map(tidy, [value] if isinstance(value, str) else value or [])))


def _cell(ticked: list[str], typed: list[str], task_name: TaskName) -> str:
    """An annotation as a new_label cell. What was added overrides a pre-ticked suggestion."""
    if task_name == "single":
        return JOINER.join(typed or ticked)
    if CANNOT_TELL in ticked:
        return CANNOT_TELL
    names = {*ticked, *typed}
    return JOINER.join(sorted(names - {NO_LABEL} or names))
