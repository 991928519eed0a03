"""Exact lowerings of 8-bit ops: XNNPACK's arithmetic on x86-64, or the builtin kernel's where it refuses.

Each is registered with `@lowers_exactly`, and raises `Inexact` for a form that it does not know. That form is
then imitated in float: the op reads dequantised values, and its results are rounded to the output's grid.

XNNPACK takes:

- convolutions and FULLY_CONNECTED with constant weights and bias; CONV_2D and DEPTHWISE_CONV_2D need a bias,
  and int4 weights need a FULLY_CONNECTED of even depth;
- an int8 BATCH_MATMUL whose right side has the zero point 0;
- ADD, SUB, MUL, LEAKY_RELU and QUANTIZE if the ratios of the scales are in its range, and the type stays or
  comes from float;
- MAX_POOL_2D whose stride is within the window;
- MEAN, SUM and RESIZE_BILINEAR with constant axes or size, and LOGISTIC, TANH and ELU up to rank 6. Their
  other forms are imitated.

Also imitated are most ops on int16, other weights of under 8 bits, an int4 matrix of over 2²² weights, int8
convolutions whose weights have a zero point, a uint8 TRANSPOSE_CONV that XNNPACK refuses, and forms in which
LiteRT's kernel overflows or is several steps off the definition.
"""
