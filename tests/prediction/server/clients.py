"""A real server on loopback, and the requests that tests send to it."""

import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import uvicorn
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from calitune import web

PATIENCE = 120  # seconds, after which a test that would hang fails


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
