PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo serve test test-slow test-kernels test-lowest

demo: .venv/installed
	@mkdir -p build
	$(BIN)/nearkin fit examples/sacramento.csv --target price \
	    --location latitude,longitude --comparables 5 \
	    -o build/homes.nearkin --report build/homes.html
	@echo
	$(BIN)/nearkin predict build/homes.nearkin examples/listings.csv -o build/priced.csv
	@echo
	$(BIN)/nearkin explain build/homes.nearkin examples/listings.csv --row 0 \
	    --report build/listing.html
	@echo
	@echo "Open build/listing.html and build/homes.html in a browser."

serve: .venv/installed-serve
	@mkdir -p build
	$(BIN)/nearkin fit examples/sacramento.csv --target price \
	    --location latitude,longitude --comparables 5 -o build/comparables.nearkin
	@echo
	$(BIN)/nearkin serve build/comparables.nearkin

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 -m slow

# The tests of the kernels again: with bounds checks, and compiled for AVX2 alone if they have just run on AVX-512.
# Then the int8 scan without byte instructions, which has the arithmetic of VNNI.
test-kernels: .venv/installed-dev
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -n 2 -q $(KERNEL_TESTS)
	if grep -qsw avx512bw /proc/cpuinfo; then $(AVX2) $(BIN)/pytest -n 2 -q $(KERNEL_TESTS); fi
	$(PORTABLE) $(BIN)/pytest -q tests/search/test_tuned_scan.py -k "int8 or byte"

# A short run on the lowest version of each dependency that pyproject.toml allows.
test-lowest: .venv/installed-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --editable ".[dask]"
	$(BIN)/uv pip install --quiet --python $(LOWEST) hypothesis pytest pytest-xdist
	$(LOWEST)/bin/pytest -n 2 -q -W ignore::DeprecationWarning -k "not $(SPARSE_CHECK)" $(LOWEST_TESTS)

# scikit-learn 1.6 gives this check even to estimators that declare no sparse input. Later versions leave it out.
SPARSE_CHECK := check_sample_weight_equivalence_on_sparse_data
LOWEST := build/lowest
LOWEST_TESTS := tests/io tests/schema tests/cli/test_predict.py tests/cli/test_inspect.py tests/cli/test_changes.py \
    tests/persistence/test_released.py tests/estimators/test_classic.py tests/report/test_figures.py \
    tests/distributed/test_index.py tests/cli/test_process.py::test_every_command_has_help
KERNEL_TESTS := tests/runtime/test_kernel_cache.py tests/search tests/neighbors/test_imputer.py tests/methods/test_gradients.py tests/methods/test_trees.py tests/inspection/test_explain.py tests/persistence/test_released.py
AVX2 := NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+bmi,+bmi2,+popcnt,+lzcnt
PORTABLE := NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES=

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-serve: .venv/installed
	$(BIN)/pip install --quiet --editable ".[serve]"
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
