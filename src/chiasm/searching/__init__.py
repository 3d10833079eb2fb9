"""An index of one collection: making it, keeping it up to date, and searching it."""
