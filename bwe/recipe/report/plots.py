"""The report's plots, as data URIs."""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bwe.audio import Audio
from bwe.audio.spectra import power_spectra
from bwe.recipe.plan.conditions import CONDITION_LETTERS
from bwe.recipe.report.results import Row
from bwe.util.pages import create_figure, encode_figure

_MEASURE_LABELS = {
    "pesq": "PESQ (higher is better)",
    "stoi": "STOI (higher is better)",
    "lsd": "lsd (lower is better)",
}
_SCENARIO_TITLES = {"both": "Both sides narrowband", "test": "Test side narrowband"}
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c6d31", "#7b4173")


class ChannelPlotter:
    """Plots one channel's `paper` rows of eer.tsv. Each method has the same colour in all plots."""

    def __init__(self, rows: list[Row], is_synthetic: bool) -> None:
        self._rows, self._is_synthetic = rows, is_synthetic
        methods = dict.fromkeys(row["method"] for row in rows if row["scenario"] != "matched")
        row_scenarios = {row["scenario"] for row in rows}
        self._scenarios = {
            name: title for name, title in _SCENARIO_TITLES.items() if name in row_scenarios
        }
        self._colours = {
            method: _COLOURS[index % len(_COLOURS)] for index, method in enumerate(methods)
        }
        self._colours |= {"down": "#999999", "org": "#333333"}

    def _create_figure(
        self, column_count: int, height_inches: float, sharey: bool = False
    ) -> tuple[Figure, list[Axes]]:
        figure, axes = create_figure(column_count, height_inches, sharey)
        if self._is_synthetic:
            figure.suptitle("Synthetic speakers", color="#b00020", fontsize=10)
        return figure, axes

    def _select_rows(self, scenario: str) -> list[Row]:
        reference_rows = [
            row for method in ("down", "org") for row in self._rows if row["method"] == method
        ]
        return [row for row in self._rows if row["scenario"] == scenario] + reference_rows

    def plot_eer_bars(self) -> str:
        figure, axes = self._create_figure(len(self._scenarios), 3.6, sharey=True)
        for ax, (scenario, title) in zip(axes, self._scenarios.items(), strict=True):
            for x, row in enumerate(rows := self._select_rows(scenario)):
                ax.bar(x, row["eer"], color=self._colours[row["method"]])
                ax.vlines(x, row["eer_low"], row["eer_high"], "black")
                ax.text(x, row["eer_high"], f"{row['eer']:.1f}", ha="center", va="bottom")
            ax.set_xticks(range(len(rows)), [_format_label(row, "\n") for row in rows])
            ax.set_title(title)
            ax.margins(y=0.1)
        axes[0].set_ylabel("EER %")
        return encode_figure(figure)

    def plot_det_curves(self, curves: dict[str, Row]) -> str:
        probit = np.vectorize(lambda p: NormalDist().inv_cdf(min(max(p, 1e-6), 1 - 1e-6)))
        ticks = np.array([0.1, 0.5, 2, 5, 10, 20, 40, 60, 80])
        tick_positions, tick_labels = probit(ticks / 100), [f"{tick:g}" for tick in ticks]
        figure, axes = self._create_figure(len(self._scenarios), 4.8)
        for ax, (scenario, title) in zip(axes, self._scenarios.items(), strict=True):
            for row in self._select_rows(scenario):
                curve = curves[row["condition"]]
                ax.plot(
                    probit(curve["false_alarm"]),
                    probit(curve["miss"]),
                    "--" if row["scenario"] == "matched" else "-",
                    color=self._colours[row["method"]],
                    label=_format_label(row, " "),
                )
            ax.set_xticks(tick_positions, tick_labels)
            ax.set_yticks(tick_positions, tick_labels)
            ax.set(xlim=tick_positions[[0, -1]], ylim=tick_positions[[0, -1]], title=title)
            ax.set(xlabel="False alarms %", ylabel="Misses %")
            ax.grid(alpha=0.3)
            ax.legend(loc="upper right")
        return encode_figure(figure)

    def plot_condition_panels(
        self, draw_panel: Callable[..., None], scores: dict[str, tuple[np.ndarray, np.ndarray]]
    ) -> str:
        """Draw one panel per condition, from its (target, non-target) `scores`."""
        figure, axes = self._create_figure(len(scores), 2.8)
        rows = {row["condition"]: row for row in self._rows}
        for ax, (name, condition_scores) in zip(axes, scores.items(), strict=True):
            draw_panel(ax, *condition_scores)
            ax.set_title(f"{_format_label(rows[name], ' ')}, {rows[name]['scenario']}")
        return encode_figure(figure)

    def plot_embedding_tsne(
        self, embeddings_by_method: dict[str, np.ndarray], speakers: np.ndarray
    ) -> str:
        """Plot the same clips under each method by t-SNE, coloured by speaker.

        Each array of `embeddings_by_method` is shaped (clips, dim), and `speakers` is (clips,).
        """
        from sklearn.manifold import TSNE

        embeddings = np.vstack(list(embeddings_by_method.values()))
        tsne = TSNE(
            perplexity=min(15, len(embeddings) / 4), metric="cosine", max_iter=400, random_state=0
        )
        figure, (ax,) = self._create_figure(1, 5)
        colours = np.array(_COLOURS)[np.unique(speakers, return_inverse=True)[1]]
        points = np.split(tsne.fit_transform(embeddings), len(embeddings_by_method))
        for method, xy, marker in zip(embeddings_by_method, points, "ox^", strict=False):
            ax.scatter(xy[:, 0], xy[:, 1], c=colours, marker=marker, s=28, alpha=0.8)
            ax.scatter([], [], c="black", marker=marker, label=method)
        ax.set(xticks=[], yticks=[])
        figure.legend(loc="outside right center")
        return encode_figure(figure)

    def plot_quality_boxes(self, values: dict[str, dict[str, list[float]]]) -> str:
        """Draw box plots of the per-clip `values`, keyed by measure and then by method."""
        figure, axes = self._create_figure(len(values), 3.2)
        for ax, (measure, values_by_method) in zip(axes, values.items(), strict=True):
            boxes = ax.boxplot(
                list(values_by_method.values()),
                tick_labels=list(values_by_method),
                patch_artist=True,
                medianprops={"color": "black"},
                flierprops={"markersize": 3},
            )
            for box, method in zip(boxes["boxes"], values_by_method, strict=True):
                box.set_facecolor(self._colours[method])
            ax.set_title(_MEASURE_LABELS[measure])
        return encode_figure(figure)

    def plot_mos_against_eer(self, rows: list[Row]) -> str:
        from scipy.stats import spearmanr

        figure, (ax,) = self._create_figure(1, 4.2)
        methods = dict.fromkeys(row["method"] for row in rows)
        for index, method in enumerate(methods):
            points = np.array([(row["mos"], row["eer"]) for row in rows if row["method"] == method])
            colour = self._colours.get(method, _COLOURS[index % len(_COLOURS)])
            ax.plot(*points.T, "o" if method in self._colours else "x", color=colour, label=method)
        mos_values, eers = [row["mos"] for row in rows], [row["eer"] for row in rows]
        is_constant = len(set(mos_values)) == 1 or len(set(eers)) == 1
        rho = "undefined" if is_constant else f"{spearmanr(mos_values, eers).statistic:+.2f}"
        ax.set_title(f"Spearman's rank correlation: {rho}, over {len(rows)} conditions")
        ax.set_xlabel(f"MOS of the test side, predicted by {rows[0]['predictor'].upper()}")
        ax.set_ylabel("EER %")
        figure.legend(loc="outside right center")
        return encode_figure(figure)

    def plot_quality_against_eer(self, quality_rows: list[Row]) -> str:
        figure, axes = self._create_figure(len(_MEASURE_LABELS), 3.4, sharey=True)
        quality_by_method = {row["method"]: row for row in quality_rows}
        for ax, (measure, label) in zip(axes, _MEASURE_LABELS.items(), strict=True):
            for row in self._rows:
                if measure in quality_by_method.get(row["method"], ()):
                    ax.plot(
                        quality_by_method[row["method"]][measure],
                        row["eer"],
                        "o" if row["scenario"] == "both" else "^",
                        color=self._colours[row["method"]],
                        label=row["method"] if row["scenario"] == "both" else None,
                    )
            ax.set_xlabel(label)
            ax.locator_params(axis="x", nbins=4)
        axes[0].set_ylabel("EER %  (● both sides, ▲ test side)")
        figure.legend(*axes[-1].get_legend_handles_labels(), loc="outside right center")
        return encode_figure(figure)


def plot_spectrogram(audio: Audio) -> str:
    """Plot on a fixed dB scale, so that the spectrograms of one clip are comparable."""
    figure = Figure((4.8, 2.4), layout="constrained")
    ax = figure.subplots()
    levels_db = 10 * np.log10(power_spectra(audio.samples, 512, 128).T + 1e-12)
    extent = (0, audio.duration_seconds, 0, audio.rate / 2000)
    ax.imshow(levels_db, "magma", origin="lower", aspect="auto", extent=extent, vmin=-75, vmax=15)
    ax.set(xlabel="s", ylabel="kHz")
    return encode_figure(figure, "jpeg")


def _format_label(row: Row, separator: str) -> str:
    method = row["method"]
    return f"{row['condition']}{separator}{method}" if method in CONDITION_LETTERS else method
