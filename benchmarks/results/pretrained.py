"""The table about pretrained backbones, and what adapting them with the KDE loss buys."""

from benchmarks.results.cells import percent, table
from benchmarks.results.defaults import BENCHMARKS, PRETRAINED, benchmark_run, default_cell
from benchmarks.results.lab import Lab

_METHODS = {"gkde": "GKDE", "oddl": "ODDL", "ranpac": "RanPAC", "slda": "SLDA"}
_CONTROLS = {
    "GKDE, softmax loss": {"backbone.adapt_loss": "softmax"},
    "GKDE, frozen": {"backbone.adapt": False},
}


def pretrained(lab: Lab) -> str:
    def row(benchmark: str) -> list:
        side, seeds, run = PRETRAINED[benchmark], BENCHMARKS[benchmark][2], benchmark_run(benchmark, "gkde")
        run = run.but({"backbone.image_size": side})
        controls = [percent([lab.train(run.but(settings))]) for settings in _CONTROLS.values()]
        return [
            benchmark,
            side,
            seeds,
            *(default_cell(lab, benchmark, m) for m in _METHODS),
            *controls,
        ]

    return table(["Benchmark", "Side", "Seeds", *_METHODS.values(), *_CONTROLS], map(row, PRETRAINED))
