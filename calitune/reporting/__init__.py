"""Words, charts, the terminal and the HTML page. No statistics, and no torch."""
