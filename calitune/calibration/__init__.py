"""Calibrated probabilities from logits. Start at `temperature.py`, for temperature scaling."""
