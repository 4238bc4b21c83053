"""`calitune serve`, as real clients see it on loopback."""

import base64
import io
import json
import re
import signal
import socket
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import tifffile

from calitune import CalituneError, Predictor, web
from calitune.prediction.server.monitor import WINDOW
from tests.prediction.server.clients import PATIENCE, accepted, encoded, metrics_of, post_form

ROOT = Path(__file__).parents[3]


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
