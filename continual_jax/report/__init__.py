"""One self-contained HTML page about some runs, with its figures and tables as files for a paper."""

import base64
import contextlib
import io
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jinja2
import matplotlib
from etils import epath

from continual_jax.data.tasks import UnusedDataWarning
from continual_jax.method import Method
from continual_jax.report import panels
from continual_jax.report.inspection import inspect_model
from continual_jax.report.panels import Panel
from continual_jax.report.runs import find_runs, group_runs
from continual_jax.report.tables import write_runs, write_table
from continual_jax.run.summary import stream_tables, task_tables
from continual_jax.storage.files import write_text

# Each format's metadata, without the dates that would make two reports of the same runs differ.
_FORMATS: dict[str, dict[str, Any]] = {
    "png": {"Software": None},
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A class may be named "$x$".
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # Like a paper's Times, and quick to embed.
    "font.size": 11,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.hashsalt": "",
}


def write_report(
    folders: Iterable[epath.PathLike],
    output: epath.PathLike,
    methods: list[type[Method]],
    formats: Sequence[str] = ("pdf",),
) -> None:
    """Writes the page, its figures as PNG and `formats` in `OUTPUT_figures`, and `OUTPUT_tables`."""
    output = epath.Path(output)
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the output must be an .html file, got {output}")
    if unknown := [name for name in formats if name.lower() not in _FORMATS]:
        raise ValueError(f"a figure's format is one of {', '.join(_FORMATS)}, got {unknown[0]!r}")
    found = find_runs(folders)
    groups, streams = (group_runs([run for run in found if run.streamed == kind]) for kind in (False, True))
    figure_folder, table_folder = (output.parent / f"{output.stem}_{kind}" for kind in ("figures", "tables"))
    for folder in (figure_folder, table_folder):
        folder.mkdir(parents=True, exist_ok=True)

    tables = [
        table
        for make, rows in [(task_tables, groups), (stream_tables, streams)]
        for table in make({title: [run.results for run in runs] for title, runs in rows.items()})
    ]
    for table in tables:
        write_table(table, table_folder)
    write_runs([groups, streams], tables, table_folder)

    taken: set[str] = set()

    def render(drawn: Iterator[Panel]) -> list[dict[str, str]]:
        return [_save(panel, figure_folder, formats, taken) for panel in drawn]

    best = {title: runs[0] for title, runs in panels.best(groups).items()}
    repeated = warnings.catch_warnings(action="ignore", category=UnusedDataWarning)  # The runs gave them.
    with matplotlib.rc_context(_STYLE), repeated, contextlib.ExitStack() as stack:
        stack.callback((worker := ThreadPoolExecutor(1)).shutdown, cancel_futures=True)
        # Models are read and t-SNEs are solved while this thread draws.
        inspections = worker.map(inspect_model, best.values(), itertools.repeat(methods))
        overview = render(panels.overview(groups)) if groups else []
        sections = [
            {"title": title, "run": run, "panels": render(panels.details(title, run, inspection))}
            for (title, run), inspection in zip(best.items(), inspections, strict=True)
        ] + [
            {
                "title": f"{title}, test then train",
                "run": runs[0],
                "panels": render(panels.rolling(title, runs)),
            }
            for title, runs in panels.best(streams).items()
        ]
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    page = environment.get_template("page.html").render(tables=tables, overview=overview, sections=sections)
    write_text(output, page.encode(errors="backslashreplace").decode())


def _save(panel: Panel, folder: epath.Path, formats: Sequence[str], taken: set[str]) -> dict[str, str]:
    """Writes a panel's files under a name that is not yet `taken`, and returns what the page needs."""
    if panel.figure is None:
        return {"caption": panel.caption}
    # LaTeX and every file system take such a name.
    stem = re.sub(r"[^a-z0-9_]+", "-", panel.name.lower())[-120:].strip("-")
    name = next(name for i in itertools.count(1) if (name := stem + f"-{i}" * (i > 1)) not in taken)
    taken.add(name)
    panel.figure.get_layout_engine().execute(panel.figure)  # type: ignore[union-attr]
    panel.figure.set_layout_engine(None)  # Otherwise each format lays it out again.
    files = {kind: io.BytesIO() for kind in ("png", *map(str.lower, formats))}
    for kind, file in files.items():
        panel.figure.savefig(file, format=kind, dpi=130, metadata=_FORMATS[kind])
        (folder / f"{name}.{kind}").write_bytes(file.getvalue())
    return {"caption": panel.caption, "name": name, "png": base64.b64encode(files["png"].getvalue()).decode()}
