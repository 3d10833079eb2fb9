"""Text and photos to what a model reads: tokenizers, pretrained weights, regions and their cache."""
