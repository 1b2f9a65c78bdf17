"""The quantized scan's inner loop, which keeps the sums of six queries by one panel of rows in registers.

Half of a score is a term for the row, plus one for the query, plus a sum that takes one or two instructions for each
word of two int16 or four int8 dimensions:

    |x - q|^2 / 2 = |x|^2 / 2 + |q|^2 / 2 - sum(x * q)
    sum|x - q| / 2 = sum(max(x, q)) - sum(x) / 2 - sum(q) / 2

Dimensions are processed in stages, by decreasing dispersion. The loop exits a panel after any tested stage at which all
its rows exceed the limits of all the tile's queries.
"""

from typing import Any

import numpy as np

from nearkin._runtime.byte_products import add_byte_products, finish_byte_products
from nearkin._runtime.jit import jit_callee, jit_inline
from nearkin._runtime.simd import (
    HAS_AVX512,
    convert,
    load,
    mask_less_equal,
    max_pairs,
    maximum,
    minimum,
    reinterpret,
    splat,
    store,
    sum_pairs,
)
from nearkin._search.cpu.point_space import L1_NORM, LINF_NORM, SQUARED_L2_NORM
from nearkin._search.cpu.quantization import PackedPoints
from nearkin._search.matrix import to_signed, to_unsigned

PANEL_SIZE = 64 if HAS_AVX512 else 16
TILE_SIZE = 6
STAGE_END, NEXT_TESTED_STAGE, EXIT_COUNT, DECAYED_EXIT_COUNT, REMAINING_COST = range(5)
"""The rows of `stages`, of shape (5, n_stages): each stage's end in words, and the state of `choose_stages`."""

_MAX_HALF_SCORE = 1_700_000_000
_TEST_COST, _MISPREDICTION_COST = 3, 4
"""The costs of an exit test and of a branch misprediction, in units of one word."""


@jit_inline
def _accumulate_pair(norm: int, sums: Any, rows: Any, query: np.int32) -> Any:
    """Return one query's `sums` updated with one pair of dimensions, packed as two int16 in `rows` and `query`."""
    x, q = reinterpret(rows, np.int16), reinterpret(splat(query, PANEL_SIZE), np.int16)
    if norm == SQUARED_L2_NORM:
        return sums + sum_pairs(convert(x, np.int32) * convert(q, np.int32))
    if norm == L1_NORM:
        return sums + sum_pairs(convert(maximum(x, q), np.int32))
    return reinterpret(maximum(reinterpret(sums, np.int16), abs(x - q)), np.int32)


@jit_inline
def _add_margin(norm: int, sums: Any, margin_delta: np.int32) -> Any:
    """Return `sums` plus `margin_delta`, which saves an addition in each test. LINF_NORM maxima are unchanged."""
    return sums if norm == LINF_NORM else sums + margin_delta


@jit_inline
def _finalize_sums(norm: int, sums: Any, margin: np.int32) -> Any:
    """Return `sums` as int32 with the margin included. Only LINF_NORM has yet to reduce pairs and add `margin`."""
    return convert(max_pairs(reinterpret(sums, np.int16)), np.int32) + margin if norm == LINF_NORM else sums


@jit_inline
def _sum_int8_stage(
    rows: np.ndarray, queries: np.ndarray, initial_sums: np.ndarray, start: int, stop: int
) -> tuple[Any, Any, Any, Any, Any, Any]:
    """Return the six queries' sums of products with one panel's `rows`, over the int8 words in `range(start, stop)`."""
    a, b, c = splat(initial_sums[0], PANEL_SIZE), splat(initial_sums[1], PANEL_SIZE), splat(initial_sums[2], PANEL_SIZE)
    d, e, f = splat(initial_sums[3], PANEL_SIZE), splat(initial_sums[4], PANEL_SIZE), splat(initial_sums[5], PANEL_SIZE)
    word = start
    while True:
        x, offset = load(rows, word * PANEL_SIZE, PANEL_SIZE), word * TILE_SIZE
        a = add_byte_products(a, x, queries[to_unsigned(offset)])
        b = add_byte_products(b, x, queries[to_unsigned(offset + 1)])
        c = add_byte_products(c, x, queries[to_unsigned(offset + 2)])
        d = add_byte_products(d, x, queries[to_unsigned(offset + 3)])
        e = add_byte_products(e, x, queries[to_unsigned(offset + 4)])
        f = add_byte_products(f, x, queries[to_unsigned(offset + 5)])
        word += 1
        if word == stop:
            break
    a, b, c = finish_byte_products(a), finish_byte_products(b), finish_byte_products(c)
    return a, b, c, finish_byte_products(d), finish_byte_products(e), finish_byte_products(f)


@jit_callee
def find_next_hit(
    norm: int,
    int16_word_count: int,
    stages: np.ndarray,
    rows: PackedPoints,
    panel: int,
    stop: int,
    queries: np.ndarray,
    initial_sums: np.ndarray,
    margins: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Return the first panel in `range(panel, stop)` with a row that passes for a query of the tile, or `stop`.

    On a hit, `sums` receives the panel's sums, flat (TILE_SIZE, PANEL_SIZE), with the margins included. `queries`,
    `initial_sums` and `margins` begin at the tile. The exit counts in `stages` are updated.
    """
    arguments = int16_word_count, stages, rows, panel, stop, queries, initial_sums, margins, sums
    # Constants move the branches out of the loop.
    if int16_word_count < stages[STAGE_END, stages.shape[1] - 1]:
        return _find_next_hit_for_norm(SQUARED_L2_NORM, True, *arguments)
    if norm == SQUARED_L2_NORM:
        return _find_next_hit_for_norm(SQUARED_L2_NORM, False, *arguments)
    if norm == L1_NORM:
        return _find_next_hit_for_norm(L1_NORM, False, *arguments)
    return _find_next_hit_for_norm(LINF_NORM, False, *arguments)


@jit_inline
def _find_next_hit_for_norm(
    norm: int,
    has_int8_words: bool,
    int16_word_count: int,
    stages: np.ndarray,
    rows: PackedPoints,
    panel: int,
    stop: int,
    queries: np.ndarray,
    initial_sums: np.ndarray,
    margins: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Implement `find_next_hit` for a constant `norm`. The accumulators `a` to `f` belong to the tile's six queries."""
    stage_count = stages.shape[1]
    word_count, first_stage = stages[STAGE_END, stage_count - 1], stages[NEXT_TESTED_STAGE, 0]
    first_int8_stage = 0
    while has_int8_words and stages[STAGE_END, to_unsigned(first_int8_stage)] <= int16_word_count:
        first_int8_stage += 1
    while panel < stop:
        zero, word, stage, int8_stage = splat(np.int32(0), PANEL_SIZE), 0, first_stage, first_int8_stage
        m = margins[stage * TILE_SIZE :]
        a, b, c = _add_margin(norm, zero, m[0]), _add_margin(norm, zero, m[1]), _add_margin(norm, zero, m[2])
        d, e, f = _add_margin(norm, zero, m[3]), _add_margin(norm, zero, m[4]), _add_margin(norm, zero, m[5])
        while True:
            end = stages[STAGE_END, to_unsigned(stage)]
            while not has_int8_words or word < int16_word_count:
                x, offset = load(rows.values, (panel * word_count + word) * PANEL_SIZE, PANEL_SIZE), word * TILE_SIZE
                a = _accumulate_pair(norm, a, x, queries[to_unsigned(offset)])
                b = _accumulate_pair(norm, b, x, queries[to_unsigned(offset + 1)])
                c = _accumulate_pair(norm, c, x, queries[to_unsigned(offset + 2)])
                d = _accumulate_pair(norm, d, x, queries[to_unsigned(offset + 3)])
                e = _accumulate_pair(norm, e, x, queries[to_unsigned(offset + 4)])
                f = _accumulate_pair(norm, f, x, queries[to_unsigned(offset + 5)])
                word += 1
                if word == end:
                    break
            while has_int8_words and word < end:
                start, word = word, stages[STAGE_END, to_unsigned(int8_stage)]
                s = _sum_int8_stage(
                    rows.values[panel * word_count * PANEL_SIZE :],
                    queries,
                    initial_sums[int8_stage * TILE_SIZE :],
                    start,
                    word,
                )
                a, b, c, d, e, f = a + s[0], b + s[1], c + s[2], d + s[3], e + s[4], f + s[5]
                int8_stage += 1
            min_sums = minimum(
                minimum(_finalize_sums(norm, a, m[0]), _finalize_sums(norm, b, m[1])), _finalize_sums(norm, c, m[2])
            )
            min_sums = minimum(minimum(min_sums, _finalize_sums(norm, d, m[3])), _finalize_sums(norm, e, m[4]))
            min_sums = minimum(min_sums, _finalize_sums(norm, f, m[5]))
            if not mask_less_equal(
                min_sums + load(rows.terms, (panel * stage_count + stage) * PANEL_SIZE, PANEL_SIZE), -1
            ):
                stages[EXIT_COUNT, to_unsigned(stage)] += 1
                break
            if word == word_count:
                store(sums, 0, _finalize_sums(norm, a, m[0]))
                store(sums, PANEL_SIZE, _finalize_sums(norm, b, m[1]))
                store(sums, 2 * PANEL_SIZE, _finalize_sums(norm, c, m[2]))
                store(sums, 3 * PANEL_SIZE, _finalize_sums(norm, d, m[3]))
                store(sums, 4 * PANEL_SIZE, _finalize_sums(norm, e, m[4]))
                store(sums, 5 * PANEL_SIZE, _finalize_sums(norm, f, m[5]))
                stages[EXIT_COUNT, to_unsigned(stage)] += 1
                return panel
            stage = stages[NEXT_TESTED_STAGE, to_unsigned(stage + 1)]
            previous, m = m, margins[stage * TILE_SIZE :]
            a, b = _add_margin(norm, a, m[0] - previous[0]), _add_margin(norm, b, m[1] - previous[1])
            c, d = _add_margin(norm, c, m[2] - previous[2]), _add_margin(norm, d, m[3] - previous[3])
            e, f = _add_margin(norm, e, m[4] - previous[4]), _add_margin(norm, f, m[5] - previous[5])
        panel += 1
    return stop


@jit_inline
def choose_stages(stages: np.ndarray) -> None:
    """Choose, by dynamic programming, the stages at which to test for an early exit, and set NEXT_TESTED_STAGE.

    It minimizes the total cost for the exits in DECAYED_EXIT_COUNT, which were counted with every stage tested.
    """
    stage_count = stages.shape[1]
    # Find the cheapest schedule for the tiles that reach `first_stage`, from the last stage backwards.
    for first_stage in range(stage_count - 1, -1, -1):
        arrival_count = 0
        for stage in range(first_stage, stage_count):
            arrival_count += stages[DECAYED_EXIT_COUNT, stage]
        start_word, exit_count, min_cost = stages[STAGE_END, first_stage - 1] if first_stage else 0, 0, 1 << 62
        for stage in range(first_stage, stage_count):
            exit_count += stages[DECAYED_EXIT_COUNT, stage]
            cost = arrival_count * (stages[STAGE_END, stage] - start_word + _TEST_COST)
            if stage + 1 < stage_count:
                cost += stages[REMAINING_COST, stage + 1] + _MISPREDICTION_COST * (
                    exit_count if 2 * exit_count < arrival_count else arrival_count - exit_count
                )
            if cost <= min_cost:
                min_cost, stages[NEXT_TESTED_STAGE, first_stage] = cost, stage
        stages[REMAINING_COST, first_stage] = min_cost


@jit_inline
def set_margins(margins: np.ndarray, terms: np.ndarray, stage_count: int, state_index: int, limit: float) -> None:
    """Set the margins of query `state_index` at every stage, so that rows that score at most `limit` pass.

    A row passes a stage if its sum, its term and the margin add up to less than 0.
    """
    half_limit = to_signed(limit / 2) + 1 if limit / 2 < _MAX_HALF_SCORE else _MAX_HALF_SCORE
    for stage in range(stage_count):
        offset = to_unsigned((state_index // TILE_SIZE * stage_count + stage) * TILE_SIZE + state_index % TILE_SIZE)
        margins[offset] = terms[offset] - half_limit
