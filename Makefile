PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint wheel-check bench clean

demo: .venv/installed
	@$(BIN)/refold demo

test: lint
	$(BIN)/python -m pytest -n auto

# mypy cannot follow an editable install of this layout, so it checks an installed copy.
lint: .venv/developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build .venv/copy
	$(BIN)/pip install --quiet --no-deps --target .venv/copy .
	PYTHONPATH=.venv/copy $(BIN)/mypy -p refold
	PYTHONPATH=.venv/copy $(BIN)/lint-imports

wheel-check: .venv/developer
	rm -rf build dist
	$(BIN)/python -m build --wheel . >/dev/null
	.ci/try-install dist/refold-*.whl
	.ci/try-install "git+file://$(CURDIR)"

bench: .venv/developer
	$(BIN)/pip install --quiet -r bench/requirements.txt
	$(BIN)/python -m bench

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -e ".[openai]"
	@touch $@

.venv/developer: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check -e ".[dev]"
	@touch $@

clean:
	rm -rf .venv build dist *.egg-info
