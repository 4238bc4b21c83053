"""The summary, the terminal's tables, charts and the HTML page. No torch."""
