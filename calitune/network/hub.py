"""Downloading an optional backbone's weights, failing fast so that a caller can fall back."""

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub import try_to_load_from_cache as cached
from huggingface_hub.errors import HfHubHTTPError

from calitune.core.errors import CalituneError, reason

FILE = "model.safetensors"
BUSY = (429, 500, 502, 503, 504)


def fetch_weights(backbone: str) -> None:
    """Put the weights of `timm:NAME.TAG` into the Hugging Face cache. A busy Hub is retried."""
    repository = backbone.replace(":", "/")
    if isinstance(cached(repository, FILE), str):
        return
    try:
        _require_an_answer(repository)
        hf_hub_download(repository, FILE)
    except Exception as error:  # the Hub's errors and its HTTP client's share no class
        raise CalituneError(
            f"{backbone} could not be fetched ({reason(error)}). Once the Hugging Face Hub can be "
            f"reached, switch to it by setting model.backbone to {backbone}"
        ) from None


def _require_an_answer(repository: str) -> None:
    """Ask once, since a download tries again for half a minute even without a network."""
    try:
        get_hf_file_metadata(hf_hub_url(repository, FILE))
    except HfHubHTTPError as error:
        if error.response.status_code not in BUSY:
            raise
