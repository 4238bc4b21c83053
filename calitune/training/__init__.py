"""The probe, and the one training loop with its rates and checkpoints."""
