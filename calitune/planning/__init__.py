"""Choosing what to run: `plan`, `inspect`, `lr-range` and `learning-curve`."""
