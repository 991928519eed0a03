"""Graph transformations, one per file.

A pass is a function that returns a replacement for one node, or declines. The stock delegate's merges of
padding, and of a convolution with a mul or an add, are passes here. Its other transformations, such as
dropping identities and decoding sparse weights, happen as ops are lowered.
"""
