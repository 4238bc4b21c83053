"""`next` and `label`: which images to label, and their answers."""

from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated

from typer import Option

from calitune.core import paths
from calitune.core.errors import CalituneError

if TYPE_CHECKING:
    from calitune.labelling.answers import Answers

BATCH = 40


def next_images(
    count: Annotated[int, Option(min=1, help="How many images.")] = BATCH,
    out: Annotated[Path, Option(metavar="FILE.csv", help="The table to write.")] = Path("next.csv"),
) -> None:
    """Write a table of the images to label next, to fill in with a spreadsheet."""
    _check_project()
    import pandas as pd

    from calitune.core.tables import write_table
    from calitune.dataset.corrections import CHOSEN, RANDOM
    from calitune.labelling.answers import Answers
    from calitune.labelling.session import Session, open_listing

    if out.suffix.lower() != ".csv":
        raise CalituneError(f"--out is {out}; it accepts a .csv file.")
    with open_listing() as (listing, params):
        if not listing.unlabelled:
            raise CalituneError(
                f"there are no unlabelled images. Put some in {params.data.unlabelled}."
            )
        _check_replaceable(out, Answers(listing, params.data))
        session = Session(listing, params)
        picks, progress = session.next_batch(count), session.progress()
    rows = [(p.id, p.path, p.suggested or "", "", RANDOM if p.is_random else CHOSEN) for p in picks]
    titles = ["id", "path", "suggested", "new_label", "picked"]
    write_table(out.resolve(), [pd.DataFrame(rows, columns=titles)])
    print(progress.describe())
    if not picks:
        print(f"No image is left to label, so {out} is empty. Next: dvc repro")
        return
    print(
        f"{out} has {len(picks):,} images. {sum(p.is_random for p in picks):,} were picked at "
        "random and have no suggestion: they judge the model, so skip none of them.\n"
        f"Fill in new_label with {session.file.reader.labelling.correction_form}, or with the "
        f"words 'cannot tell'. Then run:\n  calitune label --from {quote(str(out))}"
    )


def label(
    table: Annotated[
        Path, Option("--from", metavar="FILE", help="Record this table's new_label cells.")
    ],
) -> None:
    """Record labels in corrections.csv."""
    _check_project()
    from calitune.labelling.answers import Answers
    from calitune.labelling.session import open_listing

    with open_listing() as (listing, params):
        print(*Answers(listing, params.data).record_file(table), sep="\n")
        more = "`calitune next` for more, or " if listing.unlabelled else ""
    print(f"Next: {more}`dvc repro` to train.")


def _check_project() -> None:
    from calitune.project.pin import check_pin

    if not paths.PARAMS.exists():
        raise CalituneError("run this in a project, such as `calitune init --unlabelled` makes.")
    check_pin()


def _check_replaceable(out: Path, answers: "Answers") -> None:
    """Only an earlier batch makes way, and only once its answers are recorded."""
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
