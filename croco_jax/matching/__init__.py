"""Two views: feature matchers, geometric verification, image retrieval and stereo matching.

Nothing here loads weights: a network is always passed in. Only `dense` and `networks` import JAX.
"""
