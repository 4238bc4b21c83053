"""The probe, the one training loop, and the tools and diagnosis around it."""
