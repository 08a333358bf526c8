import gc
import importlib.metadata
import os
from pathlib import Path

# Set before JAX loads, and inherited by the commands: most of the suite's time is compilation.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".xla_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Tracing makes millions of small objects, which need not be collected as often as usual.
gc.set_threshold(200_000, 50, 100)
# Two workers share two cores, where idle BLAS threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A stalled hub must fail a test in time. Its client also overflows on a timeout of weeks.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"
# On a CPU these compile four times as fast. Newer JAX, or any XLA_FLAGS, tests the usual compiler.
if importlib.metadata.version("jaxlib").startswith("0.10.") and "XLA_FLAGS" not in os.environ:
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
