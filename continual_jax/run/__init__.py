"""A command's work: the stream, the loop over it, evaluation, logs, signals, sweeps and predictions."""
