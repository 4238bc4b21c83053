"""Where the pipeline keeps its files, from the project's root. dvc.yaml lists the same paths."""

from pathlib import Path

REGIMES = ("probe", "finetune")

PACKAGE = Path(__file__).parents[1]
# Where dvc.yaml, params.yaml and stages/ come from: inside a wheel's package, or the checkout.
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent

PIPELINE = Path("dvc.yaml")
LOCK = Path("dvc.lock")
PARAMS = Path("params.yaml")
VERSION_PIN = Path("calitune-version.txt")
TRAINING_PIN = Path("calitune-training.txt")
CORRECTIONS = Path("corrections.csv")
WEIGHTS = Path("weights")
CHECKPOINTS = Path(".checkpoints")
DECODED = Path(".decoded")
FEATURE_CACHE = Path(".features")
CACHES = (DECODED, FEATURE_CACHE)
LABELLING = Path(".labelling")

EXAMPLE = Path("data/example")
UNLABELLED = Path("data/unlabelled")
UNLABELLED_README = UNLABELLED / "README.md"
PREPARED = Path("data/prepared")
MANIFEST = PREPARED / "manifest.csv"
DATASET = PREPARED / "dataset.json"
CENSUS = PREPARED / "census.json"
CONTACT_SHEET = PREPARED / "contact_sheet.jpg"

GUESSES = Path("data/features/probe/guesses.npz")
SELF_TRAINING = Path("models/probe/self_training.json")
HISTORY = Path("models/finetune/history.json")
CHANGES = Path("models/finetune/changes.json")
DIAGNOSIS = Path("models/finetune/diagnosis.json")
OUT_OF_FOLD = Path("data/audit/logits.npz")
SUSPECTS = Path("data/audit/suspects.csv")
AUDIT = Path("data/audit/audit.json")
COPIES = Path("data/audit/copies.json")
FACTS = Path("data/audit/facts.json")
PREDICTIONS = Path("data/predictions.csv")
BUNDLE = Path("models/bundle")

SUMMARY = Path("metrics/summary.json")
DETAILS = Path("metrics/details.json")
FINDINGS = Path("metrics/findings.json")
IMAGES = Path("metrics/images.csv")
CONFUSION_PLOT = Path("metrics/plots/confusion.csv")
COVERAGE_PLOT = Path("metrics/plots/coverage.csv")
TRAINING_PLOT = Path("metrics/plots/training.csv")
RELIABILITY_PLOT = Path("metrics/plots/reliability.csv")
REPORT = Path("metrics/report.html")


def store(split: str) -> Path:
    return PREPARED / split


def model(regime: str) -> Path:
    return Path("models", regime, "model")


def cost(regime: str) -> Path:
    return Path("models", regime, "cost.json")


def calibration(regime: str) -> Path:
    return Path("models", regime, "calibration.json")


def features(regime: str, split: str) -> Path:
    """`split` is "test", "pool" (train, then val), or "folds" (the pool, by each fold's model)."""
    return Path("data/features", regime, f"{split}.npy")


def heatmaps(regime: str) -> Path:
    return Path("data/logits", regime, "heatmaps.npz")


def logits(regime: str, split: str) -> Path:
    return Path("data/logits", regime, f"{split}.npz")
