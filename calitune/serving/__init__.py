"""The bundle, prediction and export."""
