"""The command-line scripts, installed as `continual_launch`."""

import os

# After each factorisation OpenBLAS's threads would spin on XLA's cores. It reads this as it loads.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "8")
