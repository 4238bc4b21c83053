"""`next` and `label`: which images to label, and their answers."""

import secrets
import threading
import webbrowser
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Annotated

from typer import Option

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.files import sha256
from calitune.core.user_files import hide_from_git, output_file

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
    from calitune.labelling.label_studio import write_tasks
    from calitune.labelling.session import Session, open_listing
    from calitune.labelling.spreadsheet import batch_digest, write_batch

    if out.suffix.lower() not in (".csv", ".json"):
        raise CalituneError(f"--out is {out}; it accepts a .csv file, or .json for Label Studio.")
    is_table, config = out.suffix.lower() == ".csv", out.with_suffix(".xml")
    if out.resolve() == paths.CORRECTIONS.resolve():
        raise CalituneError(
            f"{out} holds the project's labels, and is no batch. Name another file."
        )
    with open_listing() as (listing, params), ExitStack() as outputs:
        if not listing.unlabelled:
            raise CalituneError(
                f"there are no unlabelled images. Put some in {params.data.unlabelled}."
            )
        digest = partial(batch_digest, Answers(listing, params.data)) if is_table else sha256
        file = outputs.enter_context(output_file(out, digest))
        config_file = file if is_table else outputs.enter_context(output_file(config))
        session = Session(listing, params)
        picks, progress = session.next_batch(count, out), session.progress()
        if picks and is_table:
            write_batch(session.file, picks, file)
        elif picks:
            write_tasks(session, picks, file, config_file)
    print(progress.describe())
    if not picks:
        print(f"No image is left to label, so {out} was not written. Next: dvc repro")
        return
    print(
        f"{out} has {len(picks):,} images. {sum(p.is_random for p in picks):,} were picked at "
        f"random and have no suggestion: they judge the model, so skip none of them."
    )
    if any(pick.is_shared for pick in picks):
        print("Another file or an open page has these images too, since no others are left.")
    if is_table:
        print(
            f"Fill in new_label with {session.file.reader.labelling.correction_form}, or with ? if "
            f"you cannot tell. Then run:\n  calitune label --from {quote(str(out))}"
        )
    else:
        print(
            f"In Label Studio, paste {config} into a project's labeling interface, and import "
            f"{out}. Export the answers as JSON, then run:\n  calitune label --from EXPORT.json"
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
        int,
        Option(min=0, max=65535, help="The page's port; 0 takes the last run's, or any free one."),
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
            hide_from_git(path.resolve())  # an export holds the pictures, as its tasks did
            table, passed_over = read_export(path, listing.task_name)
            print(*answers.record_table(table), *passed_over, sep="\n")
        else:
            print(*answers.record_file(path), sep="\n")
        more = "`calitune next` for more, or " if listing.unlabelled else ""
    print(f"Next: {more}`dvc repro` to train.")


def _serve_page(port: int, no_browser: bool) -> None:
    from calitune import web

    web.require_extra("calitune label")
    from calitune.labelling.memory import recall, remember
    from calitune.labelling.page import create_app
    from calitune.labelling.session import open_session

    token = secrets.token_urlsafe()

    def announce(origin: str) -> None:
        address = f"{origin}/?token={token}"
        print(f"Label at {address}", flush=True)
        print(f"Each answer is saved in {paths.CORRECTIONS} at once. Ctrl-C stops.", flush=True)
        if not no_browser:  # in a thread, since some browsers return only when they are closed
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    try:  # a browser keeps unsaved answers by port, and sends them when it is back there
        listener = web.listen(web.LOOPBACK, port or recall("port", 0))
    except CalituneError:
        listener = web.listen(web.LOOPBACK, port)
    with listener, open_session() as session:
        remember("port", listener.getsockname()[1])
        web.run(create_app(session, token, BATCH), listener, announce)
        print(session.progress().describe())
    print("Next: `dvc repro` to train.")


def _check_project() -> None:
    from calitune.project.pin import check_pin

    if not paths.PARAMS.exists():
        raise CalituneError("run this in a project, such as `calitune init --unlabelled` makes.")
    check_pin()
