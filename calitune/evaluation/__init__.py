"""What labelled data shows about a model: metrics, intervals and comparisons. No torch."""
