"""Page rendering and plots shared by the HTML reports."""

import base64
import io
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bwe.util.files import write_atomically

_CLASS_COLOURS = {"Same speaker": "#0072b2", "Different speakers": "#d55e00"}


def write_page(path: Path, template: str, **values: object) -> None:
    """Render `template` (a path relative to bwe/) to `path`, with `values` HTML-escaped."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("bwe", "."), autoescape=True)
    with write_atomically(path) as temp_path:
        temp_path.write_text(environment.get_template(template).render(values), "utf-8", "replace")


def format_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def encode_figure(figure: Figure, image_format: str = "png") -> str:
    """Return `figure` as a data URI."""
    content = io.BytesIO()
    figure.savefig(content, format=image_format, dpi=140)
    return format_data_uri(f"image/{image_format}", content.getvalue())


def create_figure(
    column_count: int, height_inches: float, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    figure = Figure((10, height_inches), layout="constrained")
    axes = list(figure.subplots(1, column_count, sharey=sharey, squeeze=False)[0])
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plot_score_distributions(
    ax: Axes, target_scores: np.ndarray, nontarget_scores: np.ndarray
) -> None:
    """Plot normalised histograms of the target and non-target scores, each shaped (trials,)."""
    edges = np.histogram_bin_edges(np.concatenate([target_scores, nontarget_scores]), 50)
    for scores, (label, colour) in zip(
        (target_scores, nontarget_scores), _CLASS_COLOURS.items(), strict=True
    ):
        densities = np.histogram(scores, edges, density=True)[0]
        ax.stairs(densities, edges, fill=True, alpha=0.5, color=colour, label=label)
    ax.set(xlabel="Score", yticks=[])
    ax.legend(fontsize="small", frameon=False)


def plot_tippett(ax: Axes, target_llrs: np.ndarray, nontarget_llrs: np.ndarray) -> None:
    """Plot the proportions of target LLRs below, and of non-target LLRs above, each value."""
    quantiles = np.linspace(0, 1, 400)
    curves = (target_llrs, quantiles), (nontarget_llrs, 1 - quantiles)
    for (llrs, proportions), colour in zip(curves, _CLASS_COLOURS.values(), strict=True):
        ax.plot(np.quantile(llrs, quantiles), proportions, color=colour)
    ax.axvline(0, color="#999999", linestyle=":")
    ax.set(xlabel="LLR", ylabel="Cumulative proportion", ylim=(0, 1))
