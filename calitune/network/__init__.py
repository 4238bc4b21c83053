"""Backbones and their stages, heads, inference and heatmaps."""
