"""`NearkinNeighbors`: similarity search, deduplication, record linkage and outlier detection without a target."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from nearkin._errors import Message, format_option, warn_notes
from nearkin._estimators.table_estimator import ColumnSelectors
from nearkin._estimators.unsupervised_base import UnsupervisedEstimator
from nearkin._schema.schema import EncodedTable
from nearkin._serialization import FloatArray
from nearkin._store.constraints import Queries
from nearkin._store.filtering.filter import Filter
from nearkin._table.frames import to_table
from nearkin._table.table import Table
from nearkin._unsupervised import result_tables
from nearkin._unsupervised.linkage.constraints import LinkageConstraints
from nearkin._unsupervised.linkage.linker import RecordLinker, check_threshold
from nearkin._unsupervised.stored_table import FeatureWeights, StoredTable, check_settings, list_nearly_unique

if TYPE_CHECKING:
    import polars as pl

    from nearkin._unsupervised.outliers import OutlierScores


class NearkinNeighbors(UnsupervisedEstimator):
    """Unsupervised similarity search, deduplication, record linkage and outlier detection on a table.

    The table may contain numbers, categories, text, dates, locations and missing values. A row's number is its index in
    the table given to `fit`. docs/similar.md describes the methods.

    Parameters
    ----------
    feature_weights : dict of column name to number, optional
        Each column's weight in the distance. The default is 1, and 0 ignores the column.
    metric : {"euclidean", "manhattan", "gower"}, default="euclidean"
        The distance metric of `kneighbors` and `matches`.
    scale : {"standard", "robust", "range", "none"}, default="standard"
        The measure of spread by which `kneighbors` and `matches` divide each column's differences.
    categorical, text, location, cyclic, time, group, id, columns, drop : optional
        The roles of the columns, as in `NearkinRegressor`.
    date_format, invalid : optional
        How cells are parsed, as in `NearkinRegressor`.
    n_jobs : int, optional
        The number of threads; by default, one for each core.

    Attributes
    ----------
    n_features_in_ : int
        The number of columns seen during `fit`.
    feature_names_in_ : ndarray of str
        The names of those columns. Defined only if `X` had column names.

    Examples
    --------
    >>> import nearkin
    >>> homes = {"sqft": [900, 950, 2400, 2500], "kind": ["flat", "flat", "house", "house"]}
    >>> nearkin.NearkinNeighbors().fit(homes).kneighbors({"sqft": 1000, "kind": "flat"}, 2)[1]
    array([[1, 0]])
    """

    metric: str
    scale: str
    stored_: StoredTable | None  # None until the table is parsed

    def __init__(
        self,
        *,
        feature_weights: FeatureWeights = None,
        metric: str = "euclidean",
        scale: str = "standard",
        categorical: ColumnSelectors = None,
        text: ColumnSelectors = None,
        location: ColumnSelectors = None,
        cyclic: Mapping[Any, float] | None = None,
        time: str | int | None = None,
        group: str | int | None = None,
        id: str | int | None = None,
        columns: ColumnSelectors = None,
        drop: ColumnSelectors = None,
        date_format: Mapping[Any, str] | None = None,
        invalid: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Store a copy of the table `X`.

        A malformed cell raises an error only later, in the methods that need its parsed value.

        Parameters
        ----------
        X : array, nested lists, dict of columns, or a pandas, Polars or Arrow table
            The training rows.
        y : ignored
            Accepted for compatibility with scikit-learn.

        Returns
        -------
        self
        """
        table = to_table(X)
        options = self._get_options()
        check_settings(table, options, self.metric, self.scale, self.n_jobs)
        # Record linkage needs no parsed table and accepts malformed cells, so text is parsed only on demand.
        parse_table = partial(
            StoredTable.fit,
            options=options,
            feature_weights=self.feature_weights,
            metric=self.metric,
            scale=self.scale,
            n_jobs=self.n_jobs,
        )
        should_parse_now = table.to_matrix is not None or not (table.row_count and table.names)
        stored_table = parse_table(table) if should_parse_now else None
        self.linker_ = RecordLinker.from_table(table, options, self.feature_weights, self.n_jobs)
        self.parse_, self.stored_ = parse_table, stored_table
        self._set_feature_names(table)
        return self

    @property
    def _stored_table(self) -> StoredTable:
        """The parsed training table. If `fit` deferred parsing, it is parsed on first use and cached in `stored_`."""
        self._check_fitted()
        if self.stored_ is None:
            table = self.linker_.table.to_table(self.linker_.table.names)
            self.stored_ = self.parse_(table)
            warn_notes(table.notes)
        return self.stored_

    def kneighbors(
        self, Q: Any = None, n_neighbors: int = 5, return_distance: bool = True, *, among: Filter | None = None
    ) -> Any:
        """Find the nearest training rows of each query.

        Parameters
        ----------
        Q : table, optional
            The query rows. If None, each training row is a query, and is not its own neighbour.
        n_neighbors : int, default=5
            The number of neighbours to return.
        return_distance : bool, default=True
            If False, return only the row numbers.
        among : Filter, optional
            Restricts which training rows may be neighbours.

        Returns
        -------
        distances, rows : ndarray of shape (n_queries, n_neighbors)
            The distances and row numbers, nearest first, padded with infinity and -1 if too few rows are eligible.
        """
        distances, row_ids = self._stored_table.find_neighbors(self._build_queries(Q, among), n_neighbors)
        return (distances, row_ids) if return_distance else row_ids

    def matches(self, Q: Any = None, n_neighbors: int = 5, *, among: Filter | None = None) -> "pl.DataFrame":
        """Find the nearest training rows of each query, and list the columns in which each agrees with the query.

        Parameters
        ----------
        Q, n_neighbors, among
            As for `kneighbors`.

        Returns
        -------
        polars.DataFrame
            One row for each neighbour, with `query`, `rank`, `row` and `distance`. `same`, `close`, `differs` and
            `missing` hold the comma-separated names of the input columns with that level of agreement, or null.

        Examples
        --------
        >>> homes = {"sqft": [900, 950, 2400], "kind": ["flat", "loft", "house"]}
        >>> NearkinNeighbors().fit(homes).matches(n_neighbors=1).select("row", "close", "differs").row(0)
        (1, 'sqft', 'kind')
        """
        queries = self._build_queries(Q, among)
        return result_tables.build_match_table(
            self._stored_table, queries.features, *self._stored_table.find_neighbors(queries, n_neighbors)
        )

    def duplicates(self, threshold: float = 0.5, *, among: Filter | None = None) -> list[list[int]]:
        """Find sets of rows that are the same record, allowing for typing errors and missing values.

        Parameters
        ----------
        threshold : float, default=0.5
            The minimum probability of being the same record at which two rows are put in one set.
        among : Filter, optional
            Restricts which rows may be paired.

        Returns
        -------
        list of list of int
            The row numbers in each set.

        Examples
        --------
        >>> names = ["Ada Byron", "Alan Turing", "Grace Hopper", "John Backus", "Emmy Noether", "Alan Turnig"]
        >>> people = {"name": names, "born": [1815, 1912, 1906, 1924, 1882, 1912]}
        >>> NearkinNeighbors().fit(people).duplicates()
        [[1, 5]]
        """
        constraints = self._build_constraints(among)
        return self.linker_.find_duplicates(threshold, constraints).list_sets()

    def duplicate_pairs(self, threshold: float = 0.5, *, among: Filter | None = None) -> "pl.DataFrame":
        """Find the pairs of rows that make up the sets of `duplicates`, each with its probability.

        Parameters
        ----------
        threshold, among
            As for `duplicates`.

        Returns
        -------
        polars.DataFrame
            One row for each pair, with `row`, `other_row` and `probability`. `same`, `close`, `differs` and `missing`
            list the names of the input columns with that level of agreement.

        Examples
        --------
        >>> names = ["Ada Byron", "Alan Turing", "Grace Hopper", "John Backus", "Emmy Noether", "Alan Turnig"]
        >>> people = {"name": names, "born": [1815, 1912, 1906, 1924, 1882, 1912]}
        >>> NearkinNeighbors().fit(people).duplicate_pairs().select("row", "other_row", "same", "close").rows()
        [(1, 5, 'born', 'name')]
        """
        constraints = self._build_constraints(among)
        return self.linker_.find_duplicates(threshold, constraints).list_pairs()

    def link(
        self, Q: Any, threshold: float = 0.5, one_to_one: bool = False, *, among: Filter | None = None
    ) -> "pl.DataFrame":
        """Link each row of another table to the training row that is the same record, if there is one.

        The linkage model is estimated from both tables, so pass all the queries in one call.

        Parameters
        ----------
        Q : table
            The query rows. Columns are matched by name. A column that is in only one of the tables is treated as part
            of the row's text.
        threshold : float, default=0.5
            The minimum match probability of a link.
        one_to_one : bool, default=False
            If True, link each training row to at most one query.
        among : Filter, optional
            Restricts which training rows a query may be linked to.

        Returns
        -------
        polars.DataFrame
            One row for each query, with `query`, `row` and `probability`. `same`, `close`, `differs` and `missing` list
            the names of the input columns with that level of agreement. If there is no link, `row` is null and
            `probability` is that of the best available candidate.

        Examples
        --------
        >>> names = ["Ada Byron", "Alan Turing", "Grace Hopper", "John Backus", "Emmy Noether"]
        >>> model = NearkinNeighbors().fit({"name": names, "born": [1815, 1912, 1906, 1924, 1882]})
        >>> model.link({"name": ["Hopper, Grace", "Kurt Goedel"], "born": [1906, None]})["row"].to_list()
        [2, None]
        """
        check_threshold(threshold)
        queries = to_table(Q)
        constraints = self._build_constraints(among, queries)
        return self.linker_.find_links(queries, constraints).list_links(threshold, bool(one_to_one))

    def _build_constraints(self, among: Filter | None, queries: Table | None = None) -> LinkageConstraints | None:
        """Return the linkage constraints that the filter `among` implies, or None if there is no filter.

        `queries` is the table to link, or None for deduplication. Raises `NotFittedError` before `fit`.
        """
        self._check_fitted()
        return None if among is None else LinkageConstraints.from_filter(among, self._stored_table, queries)

    def _build_queries(self, Q: Any, among: Filter | None) -> Queries:
        """Return the search queries for `Q`, or for the stored rows if `Q` is None, restricted by `among`.

        Warns about columns that are not compared because nearly all their values are unique.
        """
        if names := list_nearly_unique(self._stored_table.schema.excluded_columns):
            problem = f"Not compared, since nearly every row differs: {', '.join(map(repr, names))}. "
            warn_notes(
                [Message(problem, "Name a column with ", format_option("text"), " to compare it.", column=names[0])]
            )
        return self._stored_table.build_queries(None if Q is None else self._encode_queries(Q).features, among)

    def outlier_scores(self, Q: Any = None, *, among: Filter | None = None) -> FloatArray:
        """Return an outlier score for each row. Higher scores are more anomalous.

        About 1 in 100 ordinary rows scores 2 or more, and about 1 in 1,000 scores 3 or more.

        Parameters
        ----------
        Q : table, optional
            The rows to score. If None, each training row is scored against the other training rows.
        among : Filter, optional
            Restricts which training rows a row is compared with.

        Returns
        -------
        ndarray of shape (n_queries,)

        Examples
        --------
        >>> sqft = list(range(1000, 2000, 25))
        >>> price = [200 * each for each in sqft]
        >>> price[7] = 390_000
        >>> int(NearkinNeighbors().fit({"sqft": sqft, "price": price}).outlier_scores().argmax())
        7
        """
        return self._compute_outlier_scores(Q, among)[1].row_scores

    def outliers(self, Q: Any = None, *, among: Filter | None = None) -> "pl.DataFrame":
        """List all rows by decreasing outlier score, with the cells that make each one anomalous.

        Parameters
        ----------
        Q, among
            As for `outlier_scores`.

        Returns
        -------
        polars.DataFrame
            The columns are `row`, `score` and `odd_cells`, a description such as "price is 390000, expected 235000".
        """
        return result_tables.build_outlier_table(*self._compute_outlier_scores(Q, among), max_rows=None)

    def _compute_outlier_scores(self, Q: Any, among: Filter | None) -> tuple[EncodedTable, "OutlierScores"]:
        """Return the encoded rows of `Q` (the stored rows if `Q` is None) and their outlier scores."""
        encoded = self._encode_queries(Q)
        queries = self._stored_table.build_queries(None if Q is None else encoded.features, among)
        return encoded, self._stored_table.outlier_scorer.score_queries(queries, encoded.unseen_labels)
