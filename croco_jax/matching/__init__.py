"""Matching two images, and the motion between them. A network is always passed in."""
