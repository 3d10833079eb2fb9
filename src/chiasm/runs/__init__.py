"""The run folder: what it holds, and loading it to evaluate and predict."""
