"""Write benchmark results and their plot to the performance page."""

import pathlib
import re

import matplotlib.pyplot as plt

from .harness import compute_geometric_mean

DOCS = pathlib.Path(__file__).parents[2] / "docs"


def _format_ratio(value):
    return f"{value:.1f}×" if value >= 1 else f"**{value:.2f}×**"


def _get_ratios(job_results):
    return [result["ratio"] for result in job_results if result["ratio"]]


def _format_summary(results):
    yield "| Job | Peers | Worst | Geometric mean | Best |\n|---|---|--:|--:|--:|"
    for job, job_results in results.items():
        peers = sorted(
            {
                result["fastest_peer"].partition(" (")[0]
                for result in job_results
                if result["fastest_peer"]
            }
        )
        ratios = _get_ratios(job_results)
        cells = map(_format_ratio, (min(ratios), compute_geometric_mean(ratios), max(ratios)))
        yield f"| {job} | {', '.join(peers)} | {' | '.join(cells)} |"


def _plot_ratios(results):
    figure, axes = plt.subplots(figsize=(8, 0.3 * len(results) + 1), layout="constrained")
    for job_index, job_results in enumerate(results.values()):
        ratios = _get_ratios(job_results)
        colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
        axes.scatter(ratios, [job_index] * len(ratios), c=colors, s=18, alpha=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), results)
    axes.set(xscale="log", xlabel="speedup over the fastest peer, one point per case")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(DOCS / "images" / "performance.png", dpi=100)


def update_docs(results):
    """Replace the summary in docs/performance.md, and regenerate its plot."""
    page = DOCS / "performance.md"
    summary = "\n".join(
        ["<!-- summary -->\n", *_format_summary(results), "\n<!-- end of summary -->"]
    )
    page.write_text(
        re.sub("(?s)<!-- summary -->.*<!-- end of summary -->", summary, page.read_text())
    )
    _plot_ratios(results)
