"""The linear probe: a head solved on the features of a frozen backbone."""
