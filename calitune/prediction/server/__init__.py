"""`calitune serve`: predictions over HTTP. Start reading at `app.py`."""
