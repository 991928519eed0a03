"""Control flow and resource variables.

LiteRT can give wrong values when one tensor crosses a WHILE or an IF twice. That shows as a mismatch.
"""
