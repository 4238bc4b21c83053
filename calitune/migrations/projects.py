"""What earlier releases wrote into a project, which `calitune upgrade` replaces or removes."""

import json
import re
from contextlib import suppress

# The parameters whose default would change an older project's results: the release that added
# or changed each, and the value that keeps those results. The earliest release's value holds.
OLD_BEHAVIOUR: dict[str, dict[str, object]] = {
    "0.2.0": {
        "data.folds": 0,
        "data.held_out": "exact",
        "data.task": "single",
        "data.window": "bits",
        "decision.unfamiliar_share": 0,
        "model.features": "last",
    },
    "0.3.0": {"data.split_by": "name", "model.self_training": False},
    "0.4.0": {"data.keep_shape": False, "data.split_by": "content", "model.pooling": "mean"},
}
# The parameters that change its results on purpose, and what `upgrade` says when it adds them.
NEW_BEHAVIOUR = {
    "data.group_by": "your splits may change, since related images now stay together. To keep the "
    "old ones, set data.group_by to none before `dvc repro`. The guide to upgrading has the "
    "exceptions, such as a Roboflow export.",
    "decision.max_missed": "more images may be referred, since the misses of each class are now "
    "bounded. To drop that bound, set decision.max_missed to null.",
}
ADDED_FILES = {"corrections.csv": "0.2.0", "data/unlabelled/README.md": "0.3.0"}

# Up to 0.3.0, a project had copies of the stages' scripts, and more stages.
MERGED_STAGES = dict.fromkeys(["audit", "diagnose", "copies"], "evaluate") | {"bundle": "calibrate"}
RECORD = "stages/generated.json"  # 0.2.0 and 0.3.0 kept the digests of their files there
_STAGES = "prepare|probe|audit|finetune|diagnose|logits|copies|calibrate|bundle|evaluate|report"
SCRIPT = re.compile(rf"stages/(__init__|{_STAGES})\.py")
PIN = re.compile(r"pins/(core|pipeline|dataset|network|probe|finetune|calibration|checks)")
# What their stages listed, and today's do not.
DEPENDENCY = re.compile(
    rf"{SCRIPT.pattern}|{PIN.pattern}|models/probe/validation\.json|\$\{{item\.after\}}"
)

# Of the files that 0.1.0 wrote. A release that changes a file of `template.extras` adds the digest
# of the last release's here.
DIGESTS = {
    "06e7d45138bc458e",  # stages/__init__.py
    "a8a2531876729b52",  # stages/bundle.py
    "a046d8bcf3dbc52b",  # stages/calibrate.py
    "3a364fd2d78a6a73",  # stages/evaluate.py
    "fd544b4298b10fd6",  # stages/finetune.py
    "1a0199e434edddd9",  # stages/logits.py
    "295600907ef22351",  # stages/prepare.py
    "4bd15e6bbc68d1dc",  # stages/probe.py
    "0c31d02e2fa95546",  # stages/report.py
    "0c5142c9cf5e1f8c",  # .gitattributes
    "32dae3052f331ee3",  # stages/.gitignore
    "7a17ac0e6057093f",  # weights/README.md
    "5ce048f7f76b9bce",  # .github/review.py
    "f0c2ab4b7ca00764",  # .github/workflows/review.yml
}

# In their dvc.yaml.
COMMENTS = {
    "# Each stage depends on calitune-version.txt, which stands for calitune's code.",
    "# Each stage lists its data, then its script and the pins that stand for calitune's code.",
    "# A fine-tune of no epochs reuses the probe's results, so it runs after them.",
    "# The whole file: the report shows it, and so a stray key always reaches the schema.",
}


def released_digests(record: str) -> set[str]:
    """Those of the files that a release wrote. `record` is the text of RECORD, or empty."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        return DIGESTS | set(json.loads(record)["digests"].values())
    return DIGESTS


def release_of(pin: str, record: str, pipeline: str) -> str:
    """The release that wrote a project. Its own files are asked first, as a pin can be edited."""
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(record)["calitune"])
    return "0.1.0" if "-m stages.prepare" in pipeline else pin
