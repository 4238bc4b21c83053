"""What the server does with uploads that are too large, too many or too slow."""

import asyncio
import gc
import tempfile
import threading
import time
import tracemalloc
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calitune.prediction.server.limits import Limits
from calitune.prediction.server.room import Room
from calitune.prediction.server.service import TURN
from tests.prediction.server.clients import (
    PATIENCE,
    accepted,
    begin,
    encoded,
    metrics_of,
    post_form,
)


def test_a_large_file_in_a_form_never_reaches_the_disk(serve, tmp_path, monkeypatch):
    client, large = serve(), encoded(np.zeros((2000, 2000), np.uint8), "BMP")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))  # any temporary file fails
    assert post_form(client, [("large.bmp", large)]).json()[0]["label"]


def test_a_large_body_gets_413_before_it_has_been_sent(serve):
    port = serve(megabytes=0.001).base_url.port
    with begin(port, {"Content-Length": 1001}) as connection:
        answer = connection.getresponse()
        assert answer.status == 413 and b"0.001 MB" in answer.read()
    with begin(port, {"Transfer-Encoding": "chunked"}) as connection:
        connection.send(b"1f4\r\n%b\r\n" % bytes(500) * 3)
        assert connection.getresponse().status == 413
    with begin(port, {"Content-Length": 1000}) as connection:
        connection.send(bytes(1000))
        assert connection.getresponse().status == 422


def test_a_client_that_sends_everything_first_still_sees_the_refusal(serve):
    address = f"{serve(megabytes=1).base_url}/predict"
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413"):
        without_proxy.open(address, bytes(20_000_000))


@pytest.fixture
def gated(engine):
    """An engine that scores nothing until `may_score` is set, and notes each picture's order."""
    gated = SimpleNamespace(bundle=engine.bundle, batch_size=4, scored=[])
    gated.may_score = threading.Event()

    def score(pictures):
        gated.may_score.wait(PATIENCE)
        gated.scored += [int(picture[0, 0, 0]) for picture in pictures]
        return engine.score(pictures)

    gated.score = score
    return gated


def plain(grey):
    return encoded(np.full((32, 32), grey, np.uint8), "BMP")  # of one length for every grey


def until_it_holds(client, size):
    deadline = time.monotonic() + PATIENCE
    while metrics_of(client)["held_bytes"] != size:
        assert time.monotonic() < deadline


@contextmanager
def sending(port, content, sent=None):
    """A request whose first `sent` bytes have gone out."""
    with begin(port, {"Content-Length": len(content)}) as connection:
        connection.send(content[:sent])
        yield connection


def test_an_overload_gets_503_while_what_was_accepted_is_answered(serve, gated, image):
    client = serve(gated, queue=2)
    port = client.base_url.port
    with sending(port, image) as first, sending(port, image) as second:
        until_it_holds(client, 2 * len(image))
        refused = client.post("/predict", content=image)
        assert refused.status_code == 503 and refused.headers["Retry-After"]
        assert client.get("/health").status_code == 200
        gated.may_score.set()
        assert [each.getresponse().status for each in (first, second)] == [200, 200]
    assert client.post("/predict", content=image).status_code == 200


def test_a_single_request_waits_for_one_turn_of_a_large_form(serve, gated):
    client = serve(gated, queue=2)
    form = client.build_request("POST", "/predict", files=[("f", ("a.bmp", plain(0)))] * 100)
    size = len(form.read())
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(client.send, form)
        until_it_holds(client, size)
        with sending(client.base_url.port, plain(255)) as single:
            until_it_holds(client, size + len(plain(255)))
            gated.may_score.set()
            assert single.getresponse().status == 200
    assert len(answer.result().json()) == 100 and gated.scored.index(255) <= 2 * TURN


def test_uploads_that_send_nothing_hold_no_place_and_time_out(serve, image):
    client = serve(queue=1, megabytes=0.01, total_megabytes=0.01)
    with ExitStack() as stalled:
        for _ in range(8):
            stalled.enter_context(accepted(client.base_url.port, bytes(10_000)))
        assert client.post("/predict", content=image).status_code == 200
    with accepted(serve(upload_seconds=0.1).base_url.port, image) as late:
        assert late.getresponse().status == 408


def test_a_stalled_upload_gives_up_its_bytes_only_when_they_are_needed(serve, image):
    client = serve(megabytes=0.01, total_megabytes=0.01, silent_seconds=0.05)
    port = client.base_url.port
    with sending(port, image, 10) as slow:
        until_it_holds(client, 10)
        time.sleep(0.2)  # several silences, with nobody waiting
        slow.send(image[10:])
        assert slow.getresponse().status == 200
    with sending(port, bytes(10_000), 9_999) as stalled:
        until_it_holds(client, 9_999)
        assert client.post("/predict", content=image).status_code == 200
        assert stalled.getresponse().status == 408
    until_it_holds(client, 0)


def test_large_uploads_wait_for_room_and_a_small_one_passes_them(serve, gated, image):
    large = encoded(np.zeros((700, 700), np.uint8), "BMP")  # 0.49 MB, which comes in pieces
    client = serve(gated, megabytes=0.5, total_megabytes=1, silent_seconds=PATIENCE)
    with ThreadPoolExecutor(12) as clients:
        answers = []
        for count in (2, 10):
            answers += [
                clients.submit(client.post, "/predict", content=large) for _ in range(count)
            ]
            until_it_holds(client, 2 * len(large))
        with sending(client.base_url.port, image) as small:
            until_it_holds(client, 2 * len(large) + len(image))
            gated.may_score.set()
            assert small.getresponse().status == 200
    assert [answer.result().status_code for answer in answers] == [200] * 12
    until_it_holds(client, 0)


@pytest.mark.parametrize("kind", ["image/png", "multipart/form-data; boundary=e"])
def test_a_refused_upload_is_freed_without_a_garbage_collection(serve, kind):
    part = b'--e\r\nContent-Disposition: form-data; name="f"; filename="a"\r\n\r\n%b\r\n'
    client, content = serve(megabytes=5), part % bytes(3_000_000) * 2
    with ExitStack() as stack:
        stack.callback(gc.enable)
        stack.callback(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        answer = client.post("/predict", content=iter([content]), headers={"Content-Type": kind})
        client.get("/health")
        assert answer.status_code == 413 and tracemalloc.get_traced_memory()[0] < 1_500_000


def test_an_upload_that_finds_no_room_in_time_gets_503(serve, gated):
    client = serve(gated, megabytes=0.003, total_megabytes=0, upload_seconds=1)
    with sending(client.base_url.port, plain(0)) as first:
        until_it_holds(client, len(plain(0)))
        refused = client.post("/predict", content=plain(0))
        gated.may_score.set()
        assert first.getresponse().status == 200
    assert refused.status_code == 503 and "--max-total-megabytes" in refused.json()["detail"]


@given(st.lists(st.integers(1, 10), min_size=1, max_size=12), st.randoms())
def test_uploads_in_any_order_all_finish_and_never_pass_the_cap(sizes, random):
    room = Room(Limits(megabytes=0, total_megabytes=10.5e-6))

    async def upload(size):
        with room.share() as share:
            for _ in range(size):
                await share.take(1, size, asyncio.get_running_loop().time() + 10)
                assert room.held <= 10
                for _ in range(random.randrange(3)):
                    await asyncio.sleep(0)

    async def together():
        await asyncio.gather(*map(upload, sizes))

    with ThreadPoolExecutor(1) as thread:  # a browser's fixture may have a loop on this one
        thread.submit(asyncio.run, together()).result()
    assert room.held == room.waiting == 0
