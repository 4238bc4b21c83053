"""Pack the regime with the lower calibrated validation NLL, for prediction."""

from calitune.calibration.bundle import write_bundle
from calitune.calibration.stored import Calibration, better_regime
from calitune.core import paths, progress
from calitune.core.dataset import DatasetInfo
from calitune.core.outputs import load_features
from calitune.core.pool import Pool
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params) -> None:
    calibrations = {name: Calibration.load(paths.calibration(name)) for name in paths.REGIMES}
    regime = better_regime(calibrations)
    info = DatasetInfo.load(paths.DATASET)
    pool = Pool.load(paths.store("train"), paths.store("val"), info)
    features = load_features(paths.features(regime, "pool"))

    write_bundle(
        paths.BUNDLE, paths.model(regime), regime, calibrations, info.preprocessing, pool, features
    )

    progress.say(f"{paths.BUNDLE} holds the {regime}.")


if __name__ == "__main__":
    run_stage(main)
