"""Cameras, rigid motions and co-visibility. Axes are OpenCV's: x right, y down, z forward."""
