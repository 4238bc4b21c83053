"""Logits and labels for the files that `calitune calibrate` reads."""

import numpy as np
import pandas as pd

CLEAN = "label,cat,dog,owl\ndog,-1.5,2.25,0\nowl,0.5,1,3\n"
VAL = {"logits": [4, 2, 1, -1, -2, -4], "labels": [1, 1, 0, 0, 1, 0]}
TEST = {"logits": [3, 1.5, 0.5, -0.5, -1.5, -3], "labels": [1, 1, 1, 0, 0, 0]}


def model(classes=3, rows=200):
    random = np.random.default_rng(0)
    labels = np.arange(rows) % classes
    return random.normal(size=(rows, classes)) + 2 * np.eye(classes)[labels], labels


def as_csv(logits, labels, names, **more):
    return pd.DataFrame(logits, columns=names).assign(label=labels, **more).to_csv(index=False)


WRITTEN = {
    "a rounding error below 0": lambda p: np.where(p < 1e-3, -1e-7, p),
    "a rounding error above 1": lambda p: np.where(p > 0.99, 1 + 1e-6, p),
    "half precision": lambda p: p.astype(np.float16),
    "uint8": lambda p: np.rint(p * 255).astype(np.uint8),
    "uint8, cut off": lambda p: np.minimum(p * 256, 255).astype(np.uint8),
    "int8": lambda p: (np.rint(p * 255) - 128).astype(np.int8),
    "uint16": lambda p: np.rint(p * 65535).astype(np.uint16),
}
