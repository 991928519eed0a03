"""What the stock GPU delegate of 2021 accepts, fails on and gets wrong.

The rules follow the delegate's model builder. It folds nothing, so only a tensor that the file stores is a
constant. Readers of a DEQUANTIZE of float16 weights see a constant; that op is on the GPU only if every other
is, and never counts towards a partition's size. SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND have parsers that are
never registered. Partitions are formed from the side of the file's first op, which may give one more than
under `full`.
"""
