"""One module a verb: parse, call, return what to print."""
