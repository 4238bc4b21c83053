"""A served model, and images to send."""

from contextlib import ExitStack

import pytest

from calitune.prediction.predictor import load_engine
from calitune.prediction.server.app import create_app
from calitune.prediction.server.limits import Limits
from tests.prediction.server.clients import running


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
