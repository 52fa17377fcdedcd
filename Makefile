PYTHON_VERSION := $(shell cat .python-version)
# Each candidate is executed, because a version manager's shim can exist and still fail.
CHECK_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null
PYTHON ?= $(shell for python in $$(which -a python$(PYTHON_VERSION) python3 python 2>/dev/null) \
	"$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null)"; \
	do "$$python" $(CHECK_VERSION) && echo "$$python" && break; done)
NO_PYTHON := t2da needs Python $(PYTHON_VERSION): run `uv python install $(PYTHON_VERSION)` or see python.org, or pass PYTHON=PATH
# Creates the virtual environment $(1), and replaces one of another Python version.
create_venv = $(1)/bin/python $(CHECK_VERSION) || "$(or $(PYTHON),$(error $(NO_PYTHON)))" -m venv --clear $(1)
BIN := .venv/bin
INSTALLED := .venv/.installed-$(PYTHON_VERSION)
PEERS := benchmarks/speed/.venv

.PHONY: install demo bench test test-slow lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml .python-version
	@$(call create_venv,.venv)
	$(BIN)/pip install --quiet --editable '.[all,dev]'
	touch $@

demo: install
	$(BIN)/t2da train point-robot --out runs/demo
	$(BIN)/t2da play runs/demo "Head 40 cm west and 0.7 m north, please" --param goal_x=-0.4 --param goal_y=0.7
	@echo "Report: runs/demo/report.html"

# The peers get the same PyTorch release as t2da.
$(PEERS)/.installed: benchmarks/speed/peers.txt $(INSTALLED)
	@$(call create_venv,$(PEERS))
	$(PEERS)/bin/pip install --quiet --requirement $< "$$($(BIN)/pip freeze | grep '^torch==')"
	$(PEERS)/bin/pip install --quiet --no-deps lerobot==0.7.1
	touch $@

# make bench PARTS="training acting" DATA=DIRECTORY OPTIONS=--tiny; see docs/speed.md.
bench: install $(PEERS)/.installed
	$(BIN)/python -m benchmarks.speed $(PARTS) $(if $(DATA),--data "$(DATA)") $(OPTIONS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m slow
