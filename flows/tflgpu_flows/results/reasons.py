"""Tells the causes among the stored reasons that keep ops off the GPU."""

import re

# What follows from another op's refusal. These are the words in stored rows, whichever version wrote them.
KNOCK_ON = re.compile(
    r"the shape of a tensor is known|it lies between ops|it shares state with|its partition is not"
    r"|an argmax pool and its|an op that the device cannot run may|the stock delegate takes the DEQUANTIZE"
    r"|its result is a constant, and no op|the accelerator does not"
)
