"""The fused recurrent ops: LSTM, RNN, SVDF and GRU. Private."""

__all__: list[str] = []
