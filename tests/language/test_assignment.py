import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from t2da.instructions.assignment import solve_assignment


@pytest.mark.parametrize("has_ties", [False, True])
def test_total_cost_equals_scipy(has_ties):
    rng = np.random.default_rng(0)
    for _ in range(200):
        row_count = rng.integers(0, 8)
        costs = rng.normal(size=(row_count, row_count + rng.integers(0, 4))).round(0 if has_ties else 9)
        columns = solve_assignment(costs)
        assert len(set(columns)) == row_count
        expected = costs[linear_sum_assignment(costs)].sum()
        assert costs[range(row_count), columns].sum() == pytest.approx(expected)
