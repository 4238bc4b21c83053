"""`calitune serve`, as real clients see it on loopback."""

import asyncio
import base64
import gc
import io
import json
import re
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import tifffile
import uvicorn
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from calitune import CalituneError, Predictor, web
from calitune.prediction.predictor import load_engine
from calitune.prediction.server.app import create_app
from calitune.prediction.server.limits import Limits
from calitune.prediction.server.monitor import WINDOW
from calitune.prediction.server.room import Room
from calitune.prediction.server.service import TURN

ROOT = Path(__file__).parents[2]
PATIENCE = 120  # seconds, after which a test that would hang fails


@pytest.fixture(scope="module")
def engine(made):
    return load_engine(made)


@pytest.fixture(scope="module")
def files(site):
    paths = sorted(site.glob("*/*.png"), key=lambda path: path.name)
    return [(path.name, path.read_bytes()) for path in paths]


@pytest.fixture(scope="module")
def image(files):
    return files[0][1]


@contextmanager
def running(app):
    with web.listen(web.LOOPBACK, 0) as listener, ThreadPoolExecutor(1) as thread:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        address = web.address_of(listener)
        thread.submit(server.run, [listener])
        try:
            with httpx.Client(base_url=address, timeout=PATIENCE, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True


@pytest.fixture
def log():
    return []


@pytest.fixture
def serve(engine, log):
    """Starts a server in this process, and gives its client."""
    with ExitStack() as stack:

        def serve(engine=engine, token=None, **limits):
            app = create_app(engine, Limits(**limits), token, log.append)
            return stack.enter_context(running(app))

        yield serve


def encoded(pixels, format="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def post_form(client, files):
    return client.post("/predict", files=[("files", file) for file in files])


def metrics_of(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        " ".join([sample.name.removeprefix("calitune_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def begin(port, headers):
    """A request whose body is left to the caller."""
    connection = HTTPConnection(web.LOOPBACK, port, timeout=PATIENCE)
    connection.putrequest("POST", "/predict")
    for header in headers.items():
        connection.putheader(*header)
    connection.endheaders()
    return closing(connection)


@contextmanager
def accepted(port, content):
    """A request that the server has taken on, which it shows by asking for the body."""
    with begin(port, {"Content-Length": len(content), "Expect": "100-continue"}) as connection:
        assert b" 100 " in connection.sock.recv(100)
        yield connection


def assert_same(answer, prediction, path):
    expected = asdict(prediction) | {"path": path}
    del expected["heatmap"]
    assert answer.keys() == expected.keys()
    for key, value in expected.items():
        is_numeric = isinstance(value, float | dict)
        assert answer[key] == (pytest.approx(value, abs=2e-3) if is_numeric else value), key


def test_a_body_gets_the_predictors_answer_whatever_its_stated_type(serve, made, image, noise):
    client, predictor = serve(), Predictor(made)
    tifffile.imwrite(deep := io.BytesIO(), noise[0].astype(np.uint16) * 257)
    for content in (image, encoded(noise[0], "JPEG"), deep.getvalue()):
        for kind in ("image/png", "application/x-www-form-urlencoded", "application/json"):
            answer = client.post("/predict", content=content, headers={"Content-Type": kind})
            assert_same(answer.json(), predictor.predict_one(content), "#0")
    assert client.post("/predict", content=iter([image[:9], image[9:]])).json()["label"]


def test_a_form_gets_a_list_in_its_order_and_the_metrics_count_it(serve, made, files, noise):
    client = serve()
    sent = [*files[:40], ("Größe.txt", b"hello"), ("noise.png", encoded(noise[0]))]
    expected = list(Predictor(made).predict([content for _, content in sent]))
    answers = post_form(client, sent).json()
    for answer, prediction, (name, _) in zip(answers, expected, sent, strict=True):
        assert_same(answer, prediction, name)
    assert client.post("/predict").status_code == 422

    counted = metrics_of(client)
    assert (counted["images_total"], counted["unreadable_total"]) == (41, 2)
    assert counted["requests_total 200"] == counted["requests_total 422"] == 1
    assert counted["request_seconds_count"] == 1 and counted["request_seconds_sum"] > 0
    for label in "0123456789":
        assert counted[f"labels_total {label}"] == sum(p.label == label for p in expected)
    for reason in ("unsure", "unfamiliar"):
        assert counted[f"referrals_total {reason}"] == sum(p.reason == reason for p in expected) > 0


def test_clients_at_once_share_batches_and_each_gets_its_own_answer(serve, engine, made, files):
    sizes, contents = [], [content for _, content in files[:48]]

    def score(pictures):
        sizes.append(len(pictures))
        return engine.score(pictures)

    client = serve(SimpleNamespace(bundle=engine.bundle, batch_size=4, score=score))
    with ThreadPoolExecutor(12) as clients:
        answers = list(clients.map(lambda each: client.post("/predict", content=each), contents))
    for answer, prediction in zip(answers, Predictor(made).predict(contents), strict=True):
        assert_same(answer.json(), prediction, "#0")
    assert sum(sizes) == 48 and 1 < max(sizes) <= 4


def test_a_failure_of_the_model_costs_only_its_own_request(serve, engine, image):
    faults = [RuntimeError("out of memory")]

    def score(pictures):
        if faults:
            raise faults.pop()
        return engine.score(pictures)

    client = serve(SimpleNamespace(bundle=engine.bundle, batch_size=4, score=score), queue=1)
    closed = {"Connection": "close"}
    answers = [client.post("/predict", content=image, headers=closed) for _ in range(2)]
    assert [answer.status_code for answer in answers] == [500, 200]
    assert metrics_of(client)["requests_total 500"] == 1


def test_drift_comes_and_goes_in_the_log_health_and_metrics(serve, engine, log, files, noise):
    client = serve(files=WINDOW)

    def state():
        return client.get("/health").json()["drift"] is not None, metrics_of(client)["drift"]

    fresh = {"status": "ok", "model": engine.bundle.id, "images": 0, "drift": None}
    assert client.get("/health").json() == fresh and fresh["model"]
    post_form(client, files[:100])
    assert state() == (False, 0) and log == []
    post_form(client, [("noise.png", encoded(pixels)) for pixels in noise] * 5)
    assert len(log) == 1 and log[0].startswith("warning")  # before anyone has asked
    assert state() == (True, 1)
    post_form(client, files[100 : 100 + WINDOW])
    assert state() == (False, 0) and "no longer" in log[-1]
    assert metrics_of(client)["window_images"] == WINDOW


def test_a_few_odd_images_are_referred_but_show_no_drift(serve, noise):
    client = serve()
    answers = post_form(client, [("noise.png", encoded(pixels)) for pixels in noise[:3]]).json()
    assert [answer["reason"] for answer in answers] == ["unfamiliar"] * 3
    assert client.get("/health").json()["drift"] is None


def png_that_claims(width, height):
    content = encoded(np.zeros((8, 8), np.uint8))
    header = b"IHDR" + struct.pack(">2I", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def test_what_is_no_image_or_would_unpack_to_too_much_is_named(serve, image, site, noise):
    from pydicom import examples, uid

    scan = examples.ct
    scan.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    scan.save_as(deflated := io.BytesIO())
    bands = np.zeros((600, 600, 13), np.uint8)
    tifffile.imwrite(many_bands := io.BytesIO(), bands, compression="zlib")
    client, path = serve(megapixels=1), str(next(site.glob("*/*.png")))
    for content, cause in [
        (b"", "empty file"),
        (path.encode(), "not a known image format"),
        (json.dumps({"path": path}).encode(), "send the file's bytes or a form"),
        (json.dumps({"b64": base64.b64encode(image).decode()}).encode(), "or a form"),
        (base64.b64encode(image), "send the file's bytes or a form"),
        (b"data:image/png;base64," + base64.b64encode(image), "or a form"),
        (f"{client.base_url}/health".encode(), "not a known image format"),
        (encoded(noise[0])[:500], "damaged"),
        (png_that_claims(2000, 501), "2000 × 501 is past the server's limit of 1 megapixels"),
        (png_that_claims(10**5, 10**5), "past the limit"),
        (many_bands.getvalue(), "600 × 600 × 13 is past"),
        (deflated.getvalue(), "deflated DICOM"),
    ]:
        for answer in (
            client.post("/predict", content=content),
            post_form(client, [(path, content)]),
        ):
            assert answer.status_code == 422 and cause in answer.json()["detail"]
    assert client.post("/predict", content=encoded(bands[..., 0])).status_code == 200


def test_a_faulty_form_is_named_and_never_answered_in_part(serve, files):
    client = serve(files=3)
    whole = httpx.Request("POST", "http://localhost", files=[("f", file) for file in files[:2]])
    kind, body = whole.headers["Content-Type"], whole.read()
    boundary = kind.rpartition("=")[2].encode()
    for content_type, content, cause in [
        (kind, body[:-60], "cut short"),
        (kind, files[0][1], "no form"),
        ("multipart/form-data", body, "No boundary"),
        (kind, b"--%b--\r\n" % boundary, "no file"),
    ]:
        answer = client.post("/predict", content=content, headers={"Content-Type": content_type})
        assert answer.status_code == 400 and cause in answer.json()["detail"]
    answer = client.post("/predict", files={"image": (None, "a.png")})
    assert answer.status_code == 400 and "'image' is no file" in answer.json()["detail"]
    assert [post_form(client, files[:count]).status_code for count in (3, 4)] == [200, 413]


def test_text_fields_beside_a_file_are_ignored_and_head_is_answered(serve, files):
    client = serve()
    answer = client.post("/predict", data={"camera": "3"}, files={"f": files[0]})
    assert answer.json() == post_form(client, files[:1]).json() and answer.json()[0]["label"]
    assert [client.head(path).status_code for path in ("/health", "/")] == [200, 200]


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


def test_a_token_guards_the_model_and_the_metrics(serve, image):
    client = serve(token="sesame")
    for token, status in [(None, 401), ("sesam", 401), ("sésame", 401), ("sesame", 200)]:
        headers = {"Authorization": f"Bearer {token}".encode()} if token else {}
        assert client.post("/predict", content=image, headers=headers).status_code == status
        assert client.get("/metrics", headers=headers).status_code == status
    assert client.get("/metrics?token=sesame").status_code == 200
    assert client.get("/health").json()["images"] == 1


def test_openapi_describes_the_answer_and_no_page_comes_from_the_network(serve, image):
    client = serve()
    described = client.get("/openapi.json").json()
    assert described["paths"].keys() == {"/predict", "/health", "/metrics"}
    answer = client.post("/predict", content=image).json()
    assert described["components"]["schemas"]["Prediction"]["properties"].keys() == answer.keys()
    assert "://" not in client.get("/").text
    assert client.get("/docs").status_code == client.get("/redoc").status_code == 404


def test_serve_names_what_keeps_it_from_starting(calitune, made, tmp_path, monkeypatch):
    with socket.create_server((web.LOOPBACK, 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(CalituneError, match=f"port {port} is in use"):
            calitune("serve", made, "--port", port)
    with pytest.raises(CalituneError, match="is no bundle"):
        calitune("serve", tmp_path, "--port", 0)
    with pytest.raises(CalituneError, match="a token is"):
        calitune("serve", made, "--token", "")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(CalituneError, match="needs uvicorn: install calitune's `web` extra"):
        calitune("serve", made)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_the_small_install_serves_and_finishes_what_it_accepted(graph, made, image, stop):
    program = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'pandas', 'scipy', 'yaml', 'jinja2', 'dvc']))\n"
        "from calitune.cli.serve import main; main()"
    )
    command = [sys.executable, "-c", program, "serve", graph, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as server, ExitStack() as stack:
        stack.callback(server.kill)
        port = int(re.search(r"http://127\.0\.0\.1:(\d+)", server.stdout.readline())[1])
        idle = stack.enter_context(closing(HTTPConnection(web.LOOPBACK, port, timeout=PATIENCE)))
        for request in [("POST", "/predict", image), ("GET", "/health"), ("GET", "/metrics")]:
            idle.request(*request)
            answer = idle.getresponse()
            assert answer.status == 200 and answer.read()

        with accepted(port, image) as connection:
            server.send_signal(stop)
            assert idle.sock.recv(1) == b""  # the shutdown has begun
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((web.LOOPBACK, port))
            connection.send(image)
            answer = json.load(connection.getresponse())
        assert_same(answer, Predictor(made).predict_one(image), "#0")
        assert server.wait(PATIENCE) == 0 and server.stderr.read() == ""


@pytest.fixture
def page(browser):
    expect.set_options(timeout=1000 * PATIENCE)
    with closing(browser.new_page()) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def drop(page, name, content):
    script = """([name, content]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(content)], name));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.evaluate(script, [name, list(content)])
    return page.locator("article").first


@pytest.mark.slow
def test_the_page_asks_for_the_token_first_and_keeps_names_as_text(serve, page, made, image):
    address, name, loaded = str(serve(token="sesame").base_url), "<b>one.png", []
    page.on("request", lambda request: loaded.append(request.url))
    page.goto(address)
    expect(field := page.get_by_label("token")).to_be_visible()
    card = drop(page, name, image)
    expect(card).to_contain_text("Waiting for the token")
    assert not any(url.endswith("/predict") for url in loaded)
    field.fill("sesam")
    field.press("Enter")
    expect(page.locator("#login")).to_contain_text("wrong")
    field.fill("sesame")
    field.press("Enter")
    expect(card.locator("h2")).to_have_text(Predictor(made).predict_one(image).label)
    assert page.locator("article").count() == 1 and not field.is_visible()
    assert card.locator("small").inner_text() == name and card.locator("tr").count() == 5
    page.set_input_files("#files", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"hello"})
    expect(card).to_contain_text("not a known image format")
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert all(url.removeprefix("blob:").startswith(address) for url in loaded)


@pytest.mark.slow
def test_the_page_shows_a_label_that_is_not_among_the_most_probable(serve, page, image):
    page.goto(str(serve().base_url))
    probabilities = {str(digit): (9 - digit) / 45 for digit in range(10)}
    answer = {"label": "8", "confidence": 1 / 45, "probabilities": probabilities}
    page.route("**/predict", lambda route: route.fulfill(json=answer))
    card = drop(page, "a.png", image)
    expect(card.locator("td:first-child")).to_have_text(list("80123"))
    expect(card.locator("tr.label")).to_contain_text("2.2%")
    assert "“0” is more probable" in card.inner_text() and not page.is_visible("#login")


@pytest.mark.slow
def test_the_page_says_that_the_server_is_gone_and_tries_again(serve, page, made, image):
    page.goto(str(serve().base_url))
    page.route("**/*", lambda route: route.abort())
    card = drop(page, "a.png", image)
    expect(card).to_contain_text("The server cannot be reached")
    page.route("**/predict", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    card.get_by_text("Try again").click()
    expect(card).to_contain_text("status 502")
    page.unroute_all()
    card.get_by_text("Try again").click()
    expect(card.locator("h2")).to_have_text(Predictor(made).predict_one(image).label)
    assert not card.locator("button").is_visible()
