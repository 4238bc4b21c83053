"""Backbones and their stages, heads, BatchNorm policies and inference."""
