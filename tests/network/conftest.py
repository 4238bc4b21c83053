import json

import pytest
import transformers


@pytest.fixture(scope="session")
def hf_folder(tmp_path_factory):
    """Save a small transformers model as the hub would serve it."""

    def save(config, processor=None):
        folder = tmp_path_factory.mktemp("hf")
        transformers.AutoModel.from_config(config).save_pretrained(folder)
        if processor:
            processor.save_pretrained(folder)
        else:
            settings = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.5, 0.5]}
            (folder / "preprocessor_config.json").write_text(json.dumps(settings))
        return str(folder)

    return save
