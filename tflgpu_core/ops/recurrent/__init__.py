"""The fused recurrent ops: LSTM, RNN, SVDF and GRU.

The types of the input and the weights pick the arithmetic, as in LiteRT: float, hybrid or fixed point. The
input's share of all steps is computed ahead of the loop. A hybrid op rounds its state at every step, so on a
tie the last bit of a tanh moves it by a step of 8 bits. Sparse matrices are decoded at compile time.

LiteRT 2.4.1 refuses these variants or runs them wrongly. They are computed by the op's definition, and tested
against NumPy or an equivalent model:

- GRU: it does not register the op.
- LSTM with the activation NONE: it leaves the activation's result unwritten.
- LSTM with an input of rank 3, or a bidirectional one whose directions differ in size: it refuses the shapes.
- Hybrid LSTM with a scale for each row: it reads only a per-tensor scale.
- Sparse hybrid LSTM that is asymmetric, lacks a projection or is a sequence: it drops the zero point,
  crashes, or reads the weights as dense.
- Bidirectional LSTM, batch-major and merged, with a batch above 1: it leaves the state's buffer.
- Bidirectional RNN, hybrid and time-major: it runs the whole sequence once per step.
- Bidirectional RNN, batch-major, with an auxiliary input without weights: the backward direction reads the
  main input.
- Bidirectional RNN with an auxiliary input of another depth, unless float and batch-major: it steps by the
  main input's depth.
- LSTM 8x8→8 without a projection bias, or 8x8→16 with peepholes and more outputs than cells: it reads outside
  its tensors.
- SVDF with an int8 state: it takes the state for int16.

Elsewhere LiteRT is followed although it departs from the definition:

- Its sparse hybrid LSTM scales the recurrent product by the input's step, not the state's. That is the only
  way in which it runs sparse weights.
- In the integer modes the activation is always tanh, and an SVDF's RELU acts only through its output's range.
- Before an integer projection, the hidden zero point has the opposite sign. If the projection narrows, the
  peepholes walk the cells in rows as wide as the output.
- 8x8→8 is always CIFG, ignores peepholes and loses the output gate's recurrent term. Its layer norm is a
  serial float sum, which the device does not match to the bit, so in a long sequence a rare output is two
  steps off.
"""
