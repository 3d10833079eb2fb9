"""The one training loop, and all that starts, stores and reports it."""
