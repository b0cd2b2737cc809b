PYTHON ?= python3

# The tests start many processes, and each would compile all its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-envs test-lowest test-windows test-arm bench-env gpu-check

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

# The base install on other platforms, emulated. Each script says what it needs, and sets itself up.
# Emulation is slow, so these are the tests of what differs there.
ON_BOTH = tests/platforms tests/backends/test_team.py \
	'tests/ppo/test_recorded_updates.py::test_three_updates_give_the_recorded_gradients_and_weights[mixed, varied]'

# Files, signals and processes.
test-windows:
	tests/platforms/windows.sh -m pytest $(ON_BOTH) tests/runs/test_held_files.py tests/runs/test_faults.py \
		tests/envs/test_starting_workers.py tests/agent/test_training_files.py \
		tests/runs/test_runs.py::test_seeds_from_python_equal_single_runs \
		'tests/envs/test_other_processes.py::test_workers_in_an_unguarded_script_get_one_line_that_names_the_guard[spawn]' \
		tests/envs/test_other_processes.py::test_idle_workers_close_their_envs_when_their_parent_is_killed

# The kernels' numbers and bounds. The stored run has an LSTM.
test-arm:
	tests/platforms/arm.sh -m pytest tests/backends/test_products.py tests/backends/test_shuffling.py $(ON_BOTH) \
		'tests/checkpoints/test_migrations.py::test_two_more_iterations_give_the_stored_figures[version2-False]'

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
