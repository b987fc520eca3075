"""Methods of `croco-jax localize`."""
