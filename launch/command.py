"""What every command shares: short help, one-line errors and the compilation cache."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import platformdirs
from absl import app, flags, logging

from continual_jax.limits import MAX_COMPILATION_CACHE
from continual_jax.run.signals import Interrupted
from continual_jax.storage.files import trim_cache

CACHE = platformdirs.user_cache_dir("continual-jax")


def run_command(
    main: Callable[[], None], usage: str | None, define_late_flags: Callable[[list[str]], None] | None = None
) -> None:
    """Parses the flags and calls `main`.

    Args:
      main: the command.
      usage: the text that `--help` leads with.
      define_late_flags: defines the flags that depend on other flags, given the arguments.
    """

    def parse(argv: list[str]) -> list[str]:
        with _one_line_errors():
            if {"-h", "--help", "--helpshort"} & set(argv):
                print(_help(usage or ""))
                sys.exit(0)
            if define_late_flags:
                define_late_flags(argv)
            if extra := flags.FLAGS(argv)[1:]:
                raise ValueError(f"unexpected argument {extra[0]!r}: flags look like --name=value")
        return argv[:1]

    def call(_: list[str]) -> None:
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.FATAL)  # Orbax narrates every save.
        if jax.config.values["jax_compilation_cache_dir"] is None:
            jax.config.update("jax_compilation_cache_dir", f"{CACHE}/xla")
            trim_cache(Path(CACHE, "xla"), "*-cache", MAX_COMPILATION_CACHE)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        with _one_line_errors(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            main()

    app.run(call, flags_parser=parse)


def _help(usage: str) -> str:
    ours = [
        flag
        for module, found in flags.FLAGS.flags_by_module_dict().items()
        for flag in found
        if _is_ours(module) and flag.help
    ]
    lines = [
        f"  --{flag.name:<19}{flag.help}" + (f" [{flag.default}]" if flag.default else "") for flag in ours
    ]
    return "\n".join([usage.strip().replace("\n\n", "\n\n  "), "", *lines])


def _is_ours(module: str) -> bool:
    return module == sys.argv[0] or module.split(".")[0] in ("launch", "continual_launch")


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, ImportError, MemoryError, flags.Error) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except Interrupted as stop:
        print(f"Stopped by {stop}. Run the same command to continue.", file=sys.stderr)
        sys.exit(128 + stop.number)
    except KeyboardInterrupt:
        sys.exit(130)
