"""calitune beside its peers, each pair measured in one run. docs/results.md has the figures."""
