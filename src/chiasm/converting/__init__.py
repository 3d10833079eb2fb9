"""Official checkpoints as run folders. One file for each family holds all that is known of its layout."""
