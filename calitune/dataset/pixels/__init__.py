"""From an image file of any format and depth to a square 8-bit picture."""
