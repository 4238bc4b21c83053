"""What validation fits: the temperature, the decision thresholds, and the bundle. No torch."""
