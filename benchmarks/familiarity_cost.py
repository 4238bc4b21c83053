"""What it costs `Predictor` to measure how familiar each image is."""

from pathlib import Path

from benchmarks.harness import fastest, show
from calitune import Predictor, fit
from calitune.bundle import open_bundle, save_bundle, without_familiarity
from calitune.core.card import CARD, Card
from calitune.dataset.public import write_digits
from calitune.deployment.export import export_onnx

IMAGES = 512


def main(scratch: Path) -> None:
    write_digits(scratch / "digits")
    # The dearest case: a head on the last backbone stage has no use for the others' features.
    params = {"finetune.epochs": 0, "model.features": "last"}
    bundle, plain = fit(scratch / "digits", scratch / "fit", params).bundle, scratch / "plain"
    save_bundle(plain, without_familiarity(open_bundle(bundle)), bundle, statistics=None)
    Card.load(plain / CARD).replace(taps=[], widths=[]).save(plain / CARD)
    files = sorted((scratch / "digits").rglob("*.png"))[:IMAGES]
    _compare("torch", bundle, plain, files)

    for folder in (bundle, plain):
        export_onnx(folder, folder.with_suffix(".onnx"))
    _compare("ONNX Runtime", bundle.with_suffix(".onnx"), plain.with_suffix(".onnx"), files)


def _compare(engine: str, measuring: Path, plain: Path, files: list[Path]) -> None:
    first, second = Predictor(measuring), Predictor(plain)
    with_it, without = fastest(
        lambda: list(first.predict(files)), lambda: list(second.predict(files)), rounds=7
    )
    detail = f"{len(files) / with_it:.0f} against {len(files) / without:.0f} files a second"
    show(f"proportion of prediction's time, on {engine}", 1 - without / with_it, detail, most=0.1)
