"""Linear sum assignment. SciPy has it, but would nearly double the runtime's size and start-up time."""

import numpy as np


def solve_assignment(costs: np.ndarray) -> list[int]:
    """A distinct column for each row of (n, m >= n) finite `costs`, with the lowest total cost.

    The Hungarian algorithm: each row is added along a shortest augmenting path.
    """
    row_count, column_count = costs.shape
    row_potentials, column_potentials = np.zeros(row_count), np.zeros(column_count)
    column_by_row, row_by_column = np.full(row_count, -1), np.full(column_count, -1)
    for start in range(row_count):
        distances, predecessors = np.full(column_count, np.inf), np.full(column_count, start)
        is_visited, row, distance = np.zeros(column_count, bool), start, 0.0
        while row >= 0:
            candidates = distance + costs[row] - row_potentials[row] - column_potentials
            is_shorter = (candidates < distances) & ~is_visited
            distances[is_shorter], predecessors[is_shorter] = candidates[is_shorter], row
            # Of equally near columns, an unassigned one ends the search.
            column = np.lexsort((row_by_column, distances, is_visited))[0]
            is_visited[column], row, distance = True, row_by_column[column], distances[column]
        slack, is_assigned = np.where(is_visited, distance - distances, 0), row_by_column >= 0
        row_potentials[start] += distance
        row_potentials[row_by_column[is_assigned]] += slack[is_assigned]
        column_potentials -= slack
        while column >= 0:
            row = row_by_column[column] = predecessors[column]
            column_by_row[row], column = column, column_by_row[row]
    return column_by_row.tolist()
