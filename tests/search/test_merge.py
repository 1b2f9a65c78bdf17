import numpy as np

from nearkin._search.merge import merge_top_k


def test_merge_top_k_breaks_ties_by_index_and_puts_padding_last():
    first_block = np.array([[1.0, 2.0, 2.0], [5.0, np.inf, np.inf]]), np.array([[2, 0, 1], [1, -1, -1]])
    second_block = np.array([[0.0, 2.0, 3.0], [np.inf, np.inf, np.inf]]), np.array([[5, 3, 4], [4, -1, -1]])
    distances, indices = merge_top_k([first_block, second_block], 3)
    assert distances.tolist() == [[0, 1, 2], [5, np.inf, np.inf]]
    assert indices.tolist() == [[5, 2, 0], [1, 4, -1]]
