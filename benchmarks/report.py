"""Turns the timings into the tables and the chart of `docs/benchmarks.md`."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.turns import Contestant
from benchmarks.workloads import IN_KERAS, WORKLOADS, Workload

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
_TABLES = re.compile(r"(?<=<!-- make bench: start -->\n).*(?=<!-- make bench: end -->)", re.DOTALL)


class Result(NamedTuple):
    """One contestant's match with tf_flowext. `ratio` is its time over tf_flowext's."""

    seconds: float
    megabytes: int
    our_seconds: float
    our_megabytes: int
    ratio: float


# By the workload's key, then by the contestant's name.
Results = Mapping[str, Mapping[str, Result]]


def machine() -> str:
    """The hardware and the versions."""
    details = Path("/proc/cpuinfo")
    text = details.read_text() if details.exists() else ""
    model = re.search(r"model name\s*: (.*)", text)
    vectors = next((f", {name}" for name in ("avx512f", "avx2") if name in text), "").upper()
    packages = ("TensorFlow", "Keras", "torch", "NumPy")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores{vectors}; {versions}"
    )


def tables(results: Results, hardware: str) -> str:
    """The goals, and then every contestant."""
    goals: list[Sequence[str]] = []
    for key, matches in results.items():
        work = WORKLOADS[key]
        goals += _goal_rows(work.title, work, matches)
        if model := matches.get(IN_KERAS):
            rebased = {
                name: Result(*result[:2], *model[:2], result.ratio / model.ratio)
                for name, result in matches.items()
            }
            goals += _goal_rows(f"The same in {IN_KERAS}", work, rebased)
    everyone = [
        (WORKLOADS[key].title if index == 0 else "", name, *_cells(result))
        for key in results
        for index, (name, result) in enumerate(results[key].items())
    ]
    return "\n".join(
        [
            f"{hardware}.\n",
            _table(("Workload", "tf_flowext", "Against", "Measured", "Goal", "Met"), goals),
            "<details><summary>Every contestant</summary>\n",
            _table(("Workload", "Contestant", "Time", "Over tf_flowext's", "Peak MB"), everyone),
            "</details>\n",
        ]
    )


def write_docs(results: Results, hardware: str) -> None:
    """Replaces the page's tables, and the chart beside it."""
    PAGE.write_text(_TABLES.sub(lambda _: tables(results, hardware), PAGE.read_text()))
    _chart(results, hardware, PAGE.with_name("speed.svg"))


def _fastest(among: Iterable[Contestant], results: Mapping[str, Result]) -> str | None:
    names = [contestant.name for contestant in among if contestant.name in results]
    return min(names, key=lambda name: results[name].ratio, default=None)


def _goal_rows(
    title: str, work: Workload, results: Mapping[str, Result]
) -> Iterator[Sequence[str]]:
    for goal in work.goals:
        if name := _fastest(goal.against, results):
            result = results[name]
            share = 1 / result.ratio
            if goal.against is work.peers:
                figures = (f"{result.ratio:.2f} times as fast", f"{1 / goal.share:g}")
            else:
                figures = (f"{share:.2f} of its time", f"{goal.share:g}")
            times = (_time(result.our_seconds), f"{name}: {_time(result.seconds)}")
            yield (title, *times, *figures, "yes" if share <= goal.share else "no")
    if work.megabytes and results:
        peak = max(result.our_megabytes for result in results.values())
        is_met = "yes" if peak < work.megabytes else "no"
        yield (title, "", "Peak memory", f"{peak:,} MB", f"{work.megabytes:,}", is_met)


def _cells(result: Result) -> tuple[str, ...]:
    return _time(result.seconds), f"{result.ratio:.2f}", f"{result.megabytes:,}"


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))


def _chart(results: Results, hardware: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    best = {key: _fastest(WORKLOADS[key].peers, results[key]) for key in results}
    bars = [
        (WORKLOADS[key].title, name, results[key][name].ratio) for key, name in best.items() if name
    ]
    titles, names, ratios = zip(*bars, strict=True)
    figure = Figure((8, 0.3 * len(bars) + 1.1), layout="constrained")
    axes = figure.subplots()
    colors = ["#1f6fb2" if ratio >= 1 else "#9aa5ad" for ratio in ratios]
    drawn = axes.barh([title.replace("`", "") for title in titles], ratios, color=colors, zorder=2)
    labels = [f"{ratio:.2f}  ({name})" for name, ratio in zip(names, ratios, strict=True)]
    axes.bar_label(drawn, labels, padding=4, fontsize=8, backgroundcolor="white", zorder=1.5)
    axes.axvline(1, color="#666666", linewidth=0.8, zorder=1)
    axes.set(xlim=(0, 1.5 * max(ratios)), xlabel="Times as fast as the fastest peer")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(hardware, fontsize=7, color="#666666")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
