"""One module per command, with a function of the command's name. Private.

Each imports what it needs only when it runs, so that `--help` and `inspect` answer at once.
"""

__all__: list[str] = []
