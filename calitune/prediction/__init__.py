"""`Predictor`, and the two engines that run a model for it."""
