"""What every folder shares: errors, files, tables, and the types that stages hand each other."""
