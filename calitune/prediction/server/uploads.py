"""From a request to pictures: within the limits, and in memory alone."""

import asyncio
import math

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.requests import ClientDisconnect

from calitune.core.dataset import Preprocessing
from calitune.core.errors import CalituneError
from calitune.dataset.pixels.formats import opened
from calitune.dataset.pixels.images import Picture, load_image
from calitune.prediction.server.limits import Limits

FORM = "multipart/form-data"
DEFLATED_DICOM = b"1.2.840.10008.1.2.1.99"  # the transfer syntax, which a file names near its start

Upload = tuple[str, bytes]  # a name, which is only ever given back, and a file's content


async def read_body(request: Request, limits: Limits) -> bytes:
    def check(size: int) -> None:
        if size > limits.megabytes * 1e6:
            limit = f"{limits.megabytes:g} MB (--max-megabytes)"
            raise HTTPException(413, f"The body is past the server's limit of {limit}.")

    check(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.upload_seconds):
            async for chunk in request.stream():
                body += chunk
                check(len(body))  # a chunked body states no length
    except TimeoutError:
        problem = f"The body did not arrive within {limits.upload_seconds:g} seconds."
        raise HTTPException(408, problem) from None
    except ClientDisconnect:
        raise HTTPException(400, "The client left before the body had arrived.") from None
    return bytes(body)


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith(FORM)


def files_of_form(content_type: str, body: bytes, limits: Limits) -> list[Upload]:
    """Parse a form in memory. `Request.form` spools to disk, and drops a truncated file."""
    uploads: list[Upload] = []
    ended = []

    def on_field(field: Field) -> None:
        name = _as_text(field.field_name)
        problem = f"The form's field {name!r} is no file. With curl, put @ before a file's name."
        raise HTTPException(400, problem)

    def on_file(file: File) -> None:
        if len(uploads) == limits.files:
            raise HTTPException(413, f"The form is past the limit of {limits.files} files.")
        file.file_object.seek(0)
        uploads.append((_as_text(file.file_name) or f"#{len(uploads)}", file.file_object.read()))

    try:
        parser = FormParser(
            FORM,
            on_field,
            on_file,
            on_end=lambda: ended.append(True),
            boundary=parse_options_header(content_type)[1].get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": math.inf},
        )
        parser.write(body)
    except FormParserError as error:
        raise HTTPException(400, f"The form is damaged: {error}.") from None
    if not ended:
        raise HTTPException(400, "The body has no closing boundary: it is cut short, or no form.")
    if not uploads:
        raise HTTPException(400, "The form has no file.")
    return uploads


def decode(content: bytes, preprocessing: Preprocessing, limits: Limits) -> Picture:
    """Decode an image, checking its header's size first to refuse a decompression bomb."""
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
