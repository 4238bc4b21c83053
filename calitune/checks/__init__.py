"""Checks of the labels, of copies between splits, and of what a fine-tune did."""
