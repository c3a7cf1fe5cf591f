import numpy as np
import pytest
from llreval.bayes_error_rate import fast_Bayes_error_rate
from llreval.quick_eval import scoreslabels_2_eer_cllr_mincllr

from bwe.data.trials import Trials
from bwe.metrics.likelihood import likelihood_measures


@pytest.mark.parametrize("decimals", [0, 6])  # With many ties, and with none.
def test_measures_match_llreval(decimals):
    rng = np.random.default_rng(decimals)
    enrol, test = np.triu_indices(200, 1)
    is_target = enrol // 5 == test // 5
    llrs = rng.normal(np.where(is_target, 4, -3), 3).round(decimals)
    actual = likelihood_measures(
        Trials.from_pairs(list(map(str, enrol)), list(map(str, test)), is_target), llrs
    )
    _, cllr, min_cllr = scoreslabels_2_eer_cllr_mincllr(llrs, is_target.astype(int))
    error = fast_Bayes_error_rate(llrs, is_target.astype(int), np.log(np.array([1 / 99])))[0]
    for name, expected in {"cllr": cllr, "min_cllr": min_cllr, "act_dcf": error / 0.01}.items():
        assert actual[name] == pytest.approx(expected, abs=1e-9)
        assert actual[f"{name}_low"] < expected < actual[f"{name}_high"] < 1.5 * expected
