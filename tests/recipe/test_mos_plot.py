"""The report's plot of MOS against EER."""

import pytest

from bwe.recipe.report import plots


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("eers", "expected"), [((0, 0, 0), "undefined"), ((3, 2, 1), "-1.00")])
def test_title_has_the_rank_correlation_if_it_is_defined(monkeypatch, eers, expected):
    monkeypatch.setattr(plots, "encode_figure", lambda figure: figure.axes[0].get_title())
    rows = [
        {"method": "up", "mos": mos, "eer": eer, "predictor": "dnsmos"}
        for mos, eer in enumerate(eers, 1)
    ]

    title = plots.ChannelPlotter([], is_synthetic=False).plot_mos_against_eer(rows)

    assert title == f"Spearman's rank correlation: {expected}, over 3 conditions"
