"""The server behind the labelling page. The page itself is in `static/`.

It keeps no answers of its own: each request reads corrections.csv, and a change is written there
before the reply goes out.
"""

import io
import threading
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Literal

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from PIL import Image
from pydantic import BaseModel

from calitune import web
from calitune.core.errors import CalituneError
from calitune.core.task import JOINER
from calitune.dataset.corrections import misspellings
from calitune.dataset.tasks import NO_LABEL
from calitune.labelling.session import Pick, Session

STATIC = Path(__file__).with_name("static")
SIDES = {"small": 400, "large": 2048}  # pixels
MOST_SUSPECTS = 24  # at a time
HEADERS = {
    "Cache-Control": "no-store",  # the images may be confidential
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",  # the page's address holds the token
}

Labels = list[str] | None  # None is no answer, or no suggestion


class Change(BaseModel):
    id: str
    before: Labels  # the answer that the page showed
    after: Labels
    checked: bool = False  # as a suspect, so that the audit need not ask again


class State(BaseModel):
    name: str
    several: bool  # whether the task is multi-label
    classes: list[tuple[str, int]]  # with their numbers of images, the oldest class first
    answers: dict[str, Labels]
    checked: list[str]
    progress: str
    refused: dict[str, str]  # from the id of each change that was not made to the reason
    warnings: list[str]


class Tile(BaseModel):
    id: str
    random: bool
    suggested: Labels
    label: Labels  # a suspect's present one


def create_app(session: Session, token: str, batch_size: int) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(web.token_check(token))])
    app.mount("/static", StaticFiles(directory=STATIC))  # the same in every project, so no secret
    app.middleware("http")(_refuse_other_sites)
    # Against DNS rebinding: a site that points its name at this machine passes for same-origin.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[web.LOOPBACK, "localhost"])
    app.add_exception_handler(CalituneError, _as_reply)
    app.add_exception_handler(OSError, _as_reply)
    lock = threading.Lock()

    @app.get("/")
    def page() -> FileResponse:
        return FileResponse(STATIC / "index.html")

    @app.get("/picture")
    def picture(id: str, size: Literal["small", "large"]) -> Response:
        file = io.BytesIO()
        pixels = session.picture(id, SIDES[size], whole=size == "large")
        Image.fromarray(pixels).save(file, "PNG", compress_level=0)  # for speed: it stays local
        return Response(file.getvalue(), media_type="image/png")

    @app.post("/batch")
    def batch() -> list[Tile]:
        with lock:
            return [_tile(session, pick) for pick in session.next_batch(batch_size)]

    @app.post("/suspects")
    def suspects() -> list[Tile]:
        with lock:
            return [_tile(session, pick) for pick in session.suspects(MOST_SUSPECTS)]

    @app.post("/answers")
    def answers(changes: list[Change]) -> State:
        with lock:
            return _apply(session, changes)

    return app


async def _refuse_other_sites(
    request: Request, handle: Callable[[Request], Awaitable[Response]]
) -> Response:
    own = f"http://{request.url.netloc}"
    if request.headers.get("origin", own) != own:
        return JSONResponse({"detail": "Requests from other sites are refused."}, 403)
    response = await handle(request)
    response.headers.update(HEADERS)
    return response


def _as_reply(_: Request, error: Exception) -> Response:
    return JSONResponse({"detail": str(error)}, 400 if isinstance(error, CalituneError) else 500)


def _apply(session: Session, changes: Sequence[Change]) -> State:
    """Make each change whose image still has the answer that the page showed."""
    cells: dict[str, str | None] = {}
    checked, refused = {}, {}
    with session.file.locked():
        earlier = session.file.read()
        for change in changes:
            now = cells.get(change.id, earlier.cells.get(change.id))
            before, after = _cell(session, change.before), _cell(session, change.after)
            if now in (before, after):
                cells[change.id], checked[change.id] = after, change.checked
            else:
                refused[change.id] = (
                    f"In another tab or an editor, the answer for {change.id} was "
                    f"{'taken back' if now is None else f'set to {now!r}'}. That was kept; "
                    "answer again to replace it."
                )
        session.record({id: cell for id, cell in cells.items() if cell is not None})
        session.file.take_back([id for id, cell in cells.items() if cell is None])
        session.file.note_checked(checked)
        corrections = session.file.read()
    counts = session.file.counts(corrections)
    new_classes = counts.keys() - session.file.counts(earlier).keys()
    return State(
        name=Path.cwd().name,
        several=session.task_name == "multi",
        classes=[
            (name, counts[name]) for name in dict.fromkeys([*session.file.reader.classes, *counts])
        ],
        answers={id: session.labels_in(cell) for id, cell in corrections.cells.items()},
        checked=sorted(session.file.checked()),
        progress=session.progress().describe(),
        refused=refused,
        warnings=list(misspellings(counts, new_classes)),
    )


def _cell(session: Session, labels: Labels) -> str | None:
    if labels is None:
        return None
    if session.task_name == "multi" and any(JOINER in name for name in labels):
        raise CalituneError(f"A label cannot hold {JOINER!r}, which stands between labels.")
    return JOINER.join(sorted(labels)) or NO_LABEL


def _tile(session: Session, pick: Pick) -> Tile:
    suggested, label = session.labels_in(pick.suggested), session.labels_in(pick.label)
    return Tile(id=pick.id, random=pick.is_random, suggested=suggested, label=label)
