"""Downloading an optional backbone's weights, failing fast so that a caller can fall back."""

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub import try_to_load_from_cache as cached

from calitune.core.errors import CalituneError, reason

FILE = "model.safetensors"


def fetch_weights(backbone: str) -> None:
    """Put the weights of `timm:NAME.TAG` into the Hugging Face cache, or fail without waiting."""
    repository = backbone.replace(":", "/")
    if isinstance(cached(repository, FILE), str):
        return
    try:
        # Without a network, a download tries again for half a minute. This asks once.
        get_hf_file_metadata(hf_hub_url(repository, FILE))
        hf_hub_download(repository, FILE)
    except Exception as error:  # the Hub's errors and its HTTP client's share no class
        raise CalituneError(f"{backbone} could not be fetched ({reason(error)})") from None
