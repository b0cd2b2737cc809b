PYTHON ?= python3

# The tests start many processes, and each would compile all its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-envs test-lowest bench-env gpu-check

# Trains CartPole in an environment of its own, which has no torch.
run: .venv-run/installed
	.venv-run/bin/trustclip train CartPole-v1 --eval-episodes 100

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	.venv/bin/pytest -n 2 --dist worksteal --require-packages -m "not slow"

# The longest end-to-end tests, which would take CI past a quarter of an hour on a slow machine.
test-slow: .venv/installed
	.venv/bin/pytest -n 2 --dist worksteal --require-packages -m slow

# Real envs from other packages, in an environment of its own, so that CI installs none of them.
test-envs: .venv-envs/installed
	.venv-envs/bin/pytest tests/third_party/check_envs.py

# The tests, less those of torch's and Triton's side, with each dependency at its lower bound.
# It leaves out the `integrations` extra, whose tests are then skipped.
NOT_BASE = against_sb3 cnn_engines cuda_compiles distributed examples gpu_check images linear packaging \
	tensor_envs torch torch_policy causal_lm devices recipes trl
test-lowest: .venv-lowest/installed
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-lowest/compiled .venv-lowest/bin/pytest -n 2 --dist worksteal \
		-k "not cuda" --ignore tests/released $(NOT_BASE:%=--ignore-glob '*/test_%.py')

bench-env: .venv/installed
	.venv/bin/pip install --quiet -e ".[bench]"

# Installs nothing: it uses .venv if there is one, and otherwise $(PYTHON) as it is.
gpu-check:
	PYTHONPATH="$(CURDIR)/src:$$PYTHONPATH" $(or $(wildcard .venv/bin/python),$(PYTHON)) benchmarks/gpu_check.py

.venv-run/installed: pyproject.toml
	$(PYTHON) -m venv .venv-run
	.venv-run/bin/pip install --quiet -e .
	touch $@

# The tests use only Zennit's rules, so its dependency on torchvision is left out.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile -e ".[dev]"
	.venv/bin/pip install --quiet --no-deps zennit==0.5.1
	touch $@

.venv-envs/installed: pyproject.toml
	$(PYTHON) -m venv .venv-envs
	.venv-envs/bin/pip install --quiet -e ".[test-envs]"
	touch $@

# Torch and what depends on its version stay as in `make test`: the tests use them as references.
.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '"[a-z-]+>=[0-9.]+' pyproject.toml | grep -vE 'torch|triton|ray|hatchling' \
		| sed 's/"//; s/>=/==/' > .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install --quiet --no-compile -c .venv-lowest/lowest.txt -e ".[test]"
	.venv-lowest/bin/pip install --quiet --no-deps zennit==0.5.1
	touch $@
