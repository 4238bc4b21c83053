"""From calibrated probabilities to a label, a referral and a prediction set."""
