"""Fetching the default weights from a Hub of the test's own, on loopback."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import close_session, constants

from calitune.core.errors import CalituneError
from calitune.network.hub import fetch_weights

NAME = "timm:some.model"
NO_ANSWER = 0


class Hub(BaseHTTPRequestHandler):
    """Fails with each of the server's `failures` in turn, and then serves the weights."""

    def do_HEAD(self):
        fails = self.server.failures and self.path.endswith("model.safetensors")
        if (status := self.server.failures.pop(0) if fails else 200) != NO_ANSWER:
            self.send_response(status)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", "b" * 64)
            self.send_header("Content-Length", "7")
            self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"weights")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.waits, address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", server.waits.append)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        close_session()  # a client reads the proxy's variables when it is made
        yield server
        close_session()
        server.shutdown()


@pytest.mark.parametrize("failures", [[429], [503], [503, 429, 502]], ids=str)
def test_a_busy_hub_is_asked_again(hub, tmp_path, failures):
    hub.failures = list(failures)
    fetch_weights(NAME)
    [file] = tmp_path.glob("*/snapshots/*/model.safetensors")
    assert file.read_bytes() == b"weights" and not hub.failures


@pytest.mark.parametrize("status", [404, NO_ANSWER, 503])
def test_a_failure_says_how_to_switch_back_and_only_a_busy_hub_is_waited_for(hub, status):
    hub.failures = [status] * 50
    with pytest.raises(CalituneError, match=f"setting model.backbone to {NAME}"):
        fetch_weights(NAME)
    assert bool(hub.waits) == (status == 503)
