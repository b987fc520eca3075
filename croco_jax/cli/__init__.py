"""The command line, with one module for each verb.

A verb's docstring is its `--help` text. Its `add_arguments` declares the flags, and its `run` does
the work and returns the result to print. Heavy libraries are imported only inside `run`.
"""
