"""A project of one's own: `init` makes it, the pin ties it to the code, and `upgrade` moves it."""
