"""Argument parsing for the `calitune` program."""
