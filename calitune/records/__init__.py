"""What stages hand each other: typed, frozen, and checked when read from a file. No torch."""
