"""A library's error keeps its cause when we quote it."""

import io

import pytest

from calitune.core.errors import reason

GATED = """401 Client Error. (Request ID: Root=1-6790)

Cannot access gated repo for url https://example.org/owner/model/resolve/main/model.safetensors.
Access to model owner/model is restricted. You must have access to it. Please log in."""


def test_every_line_of_a_short_message_is_kept():
    assert reason(OSError(GATED)) == " ".join(GATED.split()).removesuffix(".")
    assert reason(KeyError()) == "KeyError"


def test_a_long_message_keeps_what_failed_and_why():
    import torch

    torch.save(range(3), file := io.BytesIO())
    file.seek(0)
    with pytest.raises(Exception, match="Weights only") as caught:
        torch.load(file, weights_only=True)
    said = reason(caught.value)
    assert said.startswith("Weights only load failed") and "Unsupported global" in said
    assert said.isprintable() and len(said) < 500 < len(str(caught.value))


def test_the_error_that_a_library_wrapped_is_named_once():
    wrapper = OSError("The file could not be found.")
    wrapper.__cause__ = ConnectionError("Name or service not known")
    assert reason(wrapper) == "The file could not be found. Cause: Name or service not known"
    wrapper.args = ("Failed: Name or service not known",)
    assert reason(wrapper) == "Failed: Name or service not known"
