"""One report on a GPU: the op suite, the starter zoo, and Google's accelerator beside our engine."""
