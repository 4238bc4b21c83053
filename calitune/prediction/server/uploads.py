"""From a request to pictures: within the limits, and in memory alone."""

import asyncio
import io
import math
import re
from collections import deque
from collections.abc import AsyncIterator
from typing import cast

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import File, FormParser, parse_options_header
from starlette.types import Message

from calitune.core.dataset import Preprocessing
from calitune.core.errors import CalituneError
from calitune.dataset.pixels.formats import opened
from calitune.dataset.pixels.images import Picture, load_image
from calitune.prediction.server.limits import Limits
from calitune.prediction.server.room import Share

FORM = "multipart/form-data"
DEFLATED_DICOM = b"1.2.840.10008.1.2.1.99"  # the transfer syntax, which a file names near its start
JSON_OR_BASE64 = re.compile(rb'\s*([\[{]\s*["\[{]|"?data:|(\w+=|")?[A-Za-z0-9+/%]{64})')

Upload = tuple[str, bytes]  # a name, which is only ever given back, and a file's content


async def read_files(request: Request, share: Share, limits: Limits) -> list[Upload]:
    """The body as one file, or a form's files. Each byte is held once, and charged to `share`."""
    if is_form(request):
        return await _files_of_form(request, _chunks(request, share, limits), limits)
    body = io.BytesIO()
    async for chunk in _chunks(request, share, limits):
        body.write(chunk)
    return [("#0", body.getvalue())]  # which makes no copy


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith(FORM)


async def _chunks(request: Request, share: Share, limits: Limits) -> AsyncIterator[bytes]:
    def check(size: int) -> None:
        if size > limits.megabytes * 1e6:
            limit = f"{limits.megabytes:g} MB (--max-megabytes)"
            raise HTTPException(413, f"The body is past the server's limit of {limit}.")

    check(stated := int(request.headers.get("content-length", 0)))
    now = asyncio.get_running_loop().time
    for_room = for_client = now() + limits.upload_seconds  # deadlines
    has_more = True
    while has_more:
        message = await _next_message(request, share, limits, for_client)
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        check(size := share.held + len(chunk))  # a chunked body states no length
        whole = max(size, stated or limits.megabytes * 1e6) if has_more else size
        asked = now()
        await share.take(len(chunk), whole, for_room)
        for_client += now() - asked  # waiting for room is no fault of the client's
        yield chunk


async def _next_message(request: Request, share: Share, limits: Limits, deadline: float) -> Message:
    while (left := deadline - asyncio.get_running_loop().time()) > 0:
        try:
            async with asyncio.timeout(min(left, limits.silent_seconds)):
                message = await request.receive()
        except TimeoutError:
            if share.is_in_the_way:
                raise HTTPException(408, "The upload stalled while others were waiting.") from None
            continue
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "The client left before the body had arrived.")
        return message
    raise HTTPException(408, f"The body did not arrive within {limits.upload_seconds:g} seconds.")


async def _files_of_form(
    request: Request, chunks: AsyncIterator[bytes], limits: Limits
) -> list[Upload]:
    """Parse a form as it arrives. `Request.form` spools to disk, and drops a truncated file."""
    uploads: list[Upload] = []
    fields: deque[str] = deque(maxlen=1)  # text, which is ignored beside a file
    ended = []

    def on_file(file: File) -> None:
        if len(uploads) == limits.files:
            raise HTTPException(413, f"The form is past the limit of {limits.files} files.")
        content = cast(io.BytesIO, file.file_object).getvalue()
        uploads.append((_as_text(file.file_name) or f"#{len(uploads)}", content))
        file.close()

    try:
        parser = FormParser(
            FORM,
            lambda field: fields.append(_as_text(field.field_name)),
            on_file,
            on_end=lambda: ended.append(True),
            boundary=parse_options_header(request.headers["content-type"])[1].get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": math.inf},
        )
        try:
            async for chunk in chunks:
                parser.write(chunk)
        finally:
            parser.parser = None  # a reference cycle, which would keep a refused form in memory
    except FormParserError as error:
        raise HTTPException(400, f"The form is damaged: {error}.") from None
    if not ended:
        raise HTTPException(400, "The body has no closing boundary: it is cut short, or no form.")
    if fields and not uploads:
        problem = (
            f"The form's field {fields[0]!r} is no file. With curl, put @ before a file's name."
        )
        raise HTTPException(400, problem)
    if not uploads:
        raise HTTPException(400, "The form has no file.")
    return uploads


def decode(content: bytes, preprocessing: Preprocessing, limits: Limits) -> Picture:
    """Decode an image, checking its header's size first to refuse a decompression bomb."""
    if JSON_OR_BASE64.match(content[:256]) and content[:256].isascii():
        raise CalituneError("JSON and base64 are not read; send the file's bytes or a form")
    if DEFLATED_DICOM in content[:4096]:
        raise CalituneError("a deflated DICOM file, whose size is unknown until it is unpacked")
    with opened(content, preprocessing) as header:
        height, width, *bands = header.shape
    # Four bands count as one pixel, as red, green, blue and transparency do.
    if height * width * max(1, math.prod(bands) / 4) > limits.megapixels * 1e6:
        size = " × ".join(map(str, (width, height, *bands)))
        limit = f"{limits.megapixels:g} megapixels (--max-megapixels)"
        raise CalituneError(f"{size} is past the server's limit of {limit}")
    return load_image(content, preprocessing)


def _as_text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")
