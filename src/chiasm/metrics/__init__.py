"""Pure functions on plain values. Scores are percentages."""
