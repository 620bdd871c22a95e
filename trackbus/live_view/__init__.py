"""The console's routes, and its access to the history, the recordings, the broker and the site file."""
