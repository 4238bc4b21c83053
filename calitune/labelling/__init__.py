"""Labelling: which images to label next, and the page to label them on."""
