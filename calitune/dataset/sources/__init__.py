"""Listing the labelled images of a source: class folders, label tables and arrays."""
