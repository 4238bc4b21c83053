"""The fine-tune: the training loop, learning rates by depth, and the BatchNorm policy."""
