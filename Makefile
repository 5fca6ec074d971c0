# Each target installs what it needs into a virtual environment, which it creates.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
HEAVY = $(if $(filter 1,$(FRAMEWORKS)),frameworks)

.PHONY: demo test lint benchmark benchmark-goodput benchmark-operator frameworks images operator-images pythons
.NOTPARALLEL:

demo: $(VENV)/has-demo
	$(BIN)/python examples/xgboost_digits.py run

# FRAMEWORKS=1 also installs PyTorch, TensorFlow, JAX, Transformers and MXNet. ARGS go to pytest.
test: $(VENV)/has-test $(HEAVY)
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# FRAMEWORKS=1 and ARGS work as for `test`; try ARGS=--help.
benchmark: $(VENV)/has-benchmark $(HEAVY)
	$(BIN)/python benchmarks/run.py $(ARGS)

# It needs the test cluster, with the image of `make images`.
benchmark-goodput: $(VENV)/has-test $(VENV)/has-frameworks
	$(BIN)/python -m benchmarks.goodput $(ARGS)

benchmark-operator: $(VENV)/has-test
	$(BIN)/python benchmarks/operator_load.py $(ARGS)

frameworks: $(VENV)/has-frameworks $(VENV)/mxnet/installed

# For the test cluster, which must be up. They hold what the environments here do.
images: $(VENV)/has-test frameworks operator-images
	tests/cluster/testcluster image local.test/frameworks:1 $(VENV)/lib/python3.11/site-packages
	tests/cluster/testcluster image local.test/mxnet:1 $(VENV)/mxnet/lib/python3.11/site-packages

# The operator's is built from the Dockerfile and holds the source as it is now, so make it again after a change.
operator-images: $(VENV)/clients/installed
	tests/cluster/testcluster build local.test/operator:1 $(BIN)/python
	tests/cluster/testcluster image local.test/clients:1 $(VENV)/clients/lib/python3.11/site-packages

# The oldest and the newest Python that gangflow supports, each with the source as it is now installed. Needs micromamba.
pythons: $(VENV)/python3.10/installed $(VENV)/python3.14/installed | $(VENV)/has-lint
	for folder in $(^D); do $(BIN)/uv pip install --quiet --python $$folder/venv --reinstall-package gangflow . || exit; done

# `bare` stays without packages, so that pods can have it as their Python.
$(VENV)/python%/installed: | $(VENV)/pyvenv.cfg
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D))/bare --channel conda-forge python=$*
	$(@D)/bare/bin/python -m venv --without-pip $(@D)/venv
	@touch $@

# Other projects' clients, which the operator's tests run. gangflow is not beside them.
$(VENV)/clients/installed: Makefile | $(VENV)/pyvenv.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet metaflow==2.19.41 kubeflow-training==1.9.4 kubeflow==0.5.0
	@touch $@

# It needs an older NumPy than the others can have.
$(VENV)/mxnet/installed: | $(VENV)/pyvenv.cfg
	$(PYTHON) -m venv $(VENV)/mxnet
	$(VENV)/mxnet/bin/python -m pip install --quiet mxnet==1.9.1 numpy==1.23.5
	@touch $@

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
