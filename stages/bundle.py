"""Pack the regime with the lower calibrated validation NLL, for prediction."""

from calitune.dataset.store import DatasetInfo

from calitune.calibration.fitted import Calibration
from calitune.core import paths
from calitune.core.files import read_json
from calitune.core.stage import run_stage
from calitune.params.schema import Params
from calitune.serving.bundle import write_bundle


def main(params: Params) -> None:
    fits = {r: Calibration.from_dict(read_json(paths.calibration(r))) for r in paths.REGIMES}
    regime = min(fits, key=lambda r: fits[r].val_nll)
    preprocessing = DatasetInfo.load(paths.DATASET).preprocessing
    write_bundle(paths.BUNDLE, paths.model(regime), regime, preprocessing, fits)
    losses = ", ".join(f"{r} {fit.val_nll:.3f}" for r, fit in fits.items())
    print(f"{paths.BUNDLE} holds the {regime} (calibrated validation NLL: {losses}).")


if __name__ == "__main__":
    run_stage(main)
