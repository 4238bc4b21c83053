"""Out-of-distribution detection for single images, and a test of drift for batches."""
