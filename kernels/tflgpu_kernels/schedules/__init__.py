"""How each primitive becomes a kernel, from the templates.

Kernels are OpenCL C 1.2, specialised to static shapes. Equal kernels appear once in a program, so numbers
that differ between layers are passed as constants, not written into the text. A schedule may rank several
kernels for a node: the first is the default, and the tuner tries the others.

The cpu schedule has a few large work-items, vectors of the device's width and tiles in registers. The gpu
schedule has enough work-items to fill the chip, vectors of up to 4, and tiles and trees in local memory. It
uses neither textures nor sub-group broadcasts.

A GPU's watchdog ends a long launch. So a loop's kernel takes steps for about 2²⁷ operations at a time, and
any other is cut between its work-groups. One work-item's own loop, such as a CUMSUM's, is not cut.
"""
