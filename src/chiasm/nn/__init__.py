"""Padding-free transformer parts. Nothing here knows of images or tasks.

Shapes: T packed tokens, B sequences, W width, H heads, D = W / H.
"""
