"""`next` and `label`: which images to label, and their answers."""

import secrets
import threading
import webbrowser
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated

from typer import Option

from calitune.core import paths
from calitune.core.errors import CalituneError

if TYPE_CHECKING:
    from calitune.labelling.answers import Answers
    from calitune.labelling.session import Pick, Session

BATCH = 40


def next_images(
    count: Annotated[int, Option(min=1, help="How many images.")] = BATCH,
    out: Annotated[
        Path,
        Option(
            metavar="FILE.csv", help="The table to write, or FILE.json for Label Studio's tasks."
        ),
    ] = Path("next.csv"),
) -> None:
    """Write the images to label next, to fill in with a spreadsheet or in Label Studio."""
    _check_project()
    from calitune.labelling.answers import Answers
    from calitune.labelling.session import Session, open_listing

    write = {".csv": _write_table, ".json": _write_tasks}.get(out.suffix.lower())
    if not write:
        raise CalituneError(f"--out is {out}; it accepts a .csv file, or .json for Label Studio.")
    with open_listing() as (listing, params):
        if not listing.unlabelled:
            raise CalituneError(
                f"there are no unlabelled images. Put some in {params.data.unlabelled}."
            )
        if write is _write_table:
            _check_replaceable(out, Answers(listing, params.data))
        session = Session(listing, params)
        picks, progress = session.next_batch(count), session.progress()
        instructions = write(session, picks, out)
    print(progress.describe())
    if not picks:
        print(f"No image is left to label, so {out} is empty. Next: dvc repro")
        return
    print(
        f"{out} has {len(picks):,} images. {sum(p.is_random for p in picks):,} were picked at "
        f"random and have no suggestion: they judge the model, so skip none of them."
    )
    print(instructions)


def _write_table(session: "Session", picks: "list[Pick]", out: Path) -> str:
    import pandas as pd

    from calitune.core.tables import write_table
    from calitune.dataset.corrections import CHOSEN, RANDOM

    rows = [(p.id, p.path, p.suggested or "", "", RANDOM if p.is_random else CHOSEN) for p in picks]
    titles = ["id", "path", "suggested", "new_label", "picked"]
    write_table(out.resolve(), [pd.DataFrame(rows, columns=titles)])
    return (
        f"Fill in new_label with {session.file.reader.labelling.correction_form}, or with the "
        f"words 'cannot tell'. Then run:\n  calitune label --from {quote(str(out))}"
    )


def _write_tasks(session: "Session", picks: "list[Pick]", out: Path) -> str:
    from calitune.labelling.label_studio import write_tasks

    config = write_tasks(session, picks, out)
    return (
        f"In Label Studio, paste {config} into a project's labeling interface, and import {out}. "
        "It holds the pictures, so keep it out of git. Export the answers as JSON, then run:\n"
        "  calitune label --from EXPORT.json"
    )


def label(
    table: Annotated[
        Path | None,
        Option(
            "--from",
            metavar="FILE",
            help="Record this table's new_label cells, or Label Studio's JSON export.",
        ),
    ] = None,
    port: Annotated[
        int, Option(min=0, max=65535, help="The page's port; 0 takes any free one.")
    ] = 0,
    no_browser: Annotated[
        bool, Option("--no-browser", help="Print the page's address, and do not open it.")
    ] = False,
) -> None:
    """Label images on a local page, or record a file's labels. Both write corrections.csv."""
    _check_project()
    if table is None:
        _serve_page(port, no_browser)
    else:
        _record(table)


def _record(path: Path) -> None:
    from calitune.labelling.answers import Answers
    from calitune.labelling.label_studio import read_export
    from calitune.labelling.session import open_listing

    with open_listing() as (listing, params):
        answers = Answers(listing, params.data)
        if path.suffix.lower() == ".json":
            table, passed_over = read_export(path, listing.task_name)
            print(*answers.record_table(table), *passed_over, sep="\n")
        else:
            print(*answers.record_file(path), sep="\n")
        more = "`calitune next` for more, or " if listing.unlabelled else ""
    print(f"Next: {more}`dvc repro` to train.")


def _serve_page(port: int, no_browser: bool) -> None:
    from calitune import web

    web.require_extra("calitune label")
    from calitune.labelling.page import create_app
    from calitune.labelling.session import open_session

    token = secrets.token_urlsafe()

    def announce(origin: str) -> None:
        address = f"{origin}/?token={token}"
        print(f"Label at {address}", flush=True)
        print(f"Each answer is saved in {paths.CORRECTIONS} at once. Ctrl-C stops.", flush=True)
        if not no_browser:  # in a thread, since some browsers return only when they are closed
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    with web.listen(web.LOOPBACK, port) as listener, open_session() as session:
        web.run(create_app(session, token, BATCH), listener, announce)
        print(session.progress().describe())
    print("Next: `dvc repro` to train.")


def _check_project() -> None:
    from calitune.project.pin import check_pin

    if not paths.PARAMS.exists():
        raise CalituneError("run this in a project, such as `calitune init --unlabelled` makes.")
    check_pin()


def _check_replaceable(out: Path, answers: "Answers") -> None:
    """Refuse to overwrite anything but an earlier batch whose answers are all recorded."""
    if not out.exists() or (out.is_file() and not out.stat().st_size):
        return
    if out.resolve() == paths.CORRECTIONS.resolve():
        raise CalituneError(
            f"{out} holds the project's labels, and is no batch. Name another file."
        )
    try:
        count = answers.unrecorded(out)
    except CalituneError as error:
        raise CalituneError(
            f"{out} is no batch to overwrite. Name another file.\n{error}"
        ) from None
    if count:
        raise CalituneError(
            f"{out} has {count:,} answers that are not in {paths.CORRECTIONS}, so it is not "
            f"overwritten. Run `calitune label --from {quote(str(out))}`, or name another file."
        )
