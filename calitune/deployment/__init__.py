"""Taking a bundle elsewhere: ONNX, int8, and evaluating or recalibrating at a new site."""
