"""Structure from motion: the camera's motion between the consecutive frames of a sequence.

`pipeline` names the stages in order, and is the place to start reading. JAX is imported only if a
network matches or retrieves images.
"""
