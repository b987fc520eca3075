"""`python -m croco_jax VERB`."""

from croco_jax.cli.main import main

if __name__ == "__main__":
    main()
