"""The server behind the labelling page. The page itself is in `static/`."""

import io
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from PIL import Image
from pydantic import BaseModel, FiniteFloat

from calitune import web
from calitune.core.errors import CalituneError
from calitune.labelling import memory
from calitune.labelling.changes import Change, Labels, Ledger, State
from calitune.labelling.session import Pick, Session

STATIC = Path(__file__).with_name("static")
# Python asks the system, and Windows often calls a script plain text, which no browser runs.
MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".html": "text/html"}
SIDES = {"small": 400, "large": None}  # pixels; None for the file's own
MOST_SUSPECTS = 24  # at a time
HEADERS = {
    "Cache-Control": "no-store",  # the images may be confidential
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",  # the page's address holds the token
}

Proportion = Annotated[float, Query(ge=0, le=1)]


class Tile(BaseModel):
    id: str
    random: bool
    suggested: Labels
    label: Labels  # a suspect's present one
    picture: str
    shared: bool  # with another tab or file


def create_app(session: Session, token: str, batch_size: int) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(web.token_check(token))])
    app.mount("/static", StaticFiles(directory=STATIC))  # the same in every project, so no secret
    app.middleware("http")(_refuse_other_sites)
    # Against DNS rebinding: a site that points its name at this machine passes for same-origin.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[web.LOOPBACK, "localhost"])
    app.add_exception_handler(CalituneError, _as_reply)
    app.add_exception_handler(OSError, _as_reply)
    app.add_exception_handler(401, _for_an_old_address)
    lock, ledger = threading.Lock(), Ledger(session)

    @app.get("/")
    def page() -> FileResponse:
        return _page(200)

    @app.get("/picture")
    def picture(
        id: str,
        size: Literal["small", "large"],
        black: FiniteFloat | None = None,
        white: FiniteFloat | None = None,
    ) -> Response:
        window = None if black is None or white is None else (black, white)
        if window and window[0] >= window[1]:
            raise CalituneError("White must be a higher value than black.")
        file, pixels = io.BytesIO(), session.picture(id, SIDES[size], window)
        Image.fromarray(pixels).save(file, "PNG", compress_level=0)  # for speed: it stays local
        return Response(file.getvalue(), media_type="image/png")

    @app.post("/range")
    def value_range(
        id: str,
        left: Proportion = 0,
        top: Proportion = 0,
        right: Proportion = 1,
        bottom: Proportion = 1,
    ) -> tuple[float, float]:
        return session.value_range(id, (left, top, right, bottom))

    @app.post("/batch")
    def batch(tab: str | None = None) -> list[Tile]:
        with lock:
            return [_tile(session, pick) for pick in session.next_batch(batch_size, tab)]

    @app.post("/close")
    def close(tab: str) -> None:
        memory.release(tab)

    @app.post("/suspects")
    def suspects() -> list[Tile]:
        with lock:
            return [_tile(session, pick) for pick in session.suspects(MOST_SUSPECTS)]

    @app.post("/answers")
    def answers(changes: list[Change], tab: str = "", version: str = "") -> State | None:
        """Nothing is sent to a tab that has no changes and is up to date."""
        memory.renew(tab)
        with lock:
            return ledger.apply(changes, tab) if changes or version != ledger.version() else None

    return app


def _page(status: int) -> FileResponse:
    return FileResponse(STATIC / "index.html", status, media_type=MEDIA_TYPES[".html"])


def _for_an_old_address(request: Request, _: Exception) -> Response:
    """The page holds no secret, and tells its reader what to do when its requests are refused."""
    detail = (
        "This address is from an earlier run of calitune label. Open the one that it printed last."
    )
    return _page(401) if request.url.path == "/" else JSONResponse({"detail": detail}, 401)


async def _refuse_other_sites(
    request: Request, handle: Callable[[Request], Awaitable[Response]]
) -> Response:
    own = f"http://{request.url.netloc}"
    if request.headers.get("origin", own) != own:
        return JSONResponse({"detail": "Requests from other sites are refused."}, 403)
    response = await handle(request)
    response.headers.update(HEADERS)
    if response.status_code == 200 and (kind := MEDIA_TYPES.get(Path(request.url.path).suffix)):
        response.headers["Content-Type"] = f"{kind}; charset=utf-8"
    return response


def _as_reply(_: Request, error: Exception) -> Response:
    return JSONResponse({"detail": str(error)}, 400 if isinstance(error, CalituneError) else 500)


def _tile(session: Session, pick: Pick) -> Tile:
    return Tile(
        id=pick.id,
        random=pick.is_random,
        suggested=session.labels_in(pick.suggested),
        label=session.labels_in(pick.label),
        picture=session.file.picture(pick.id),
        shared=pick.is_shared,
    )
