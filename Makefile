# Every target sets up what it needs, in virtual environments inside this folder.
PYTHON ?= python3
VENV := .venv
OLDEST := .venv-oldest
# The environments of `make matrix`, which are kept between runs.
MATRIX ?= .venv-matrix
TOOLS := $(MATRIX)/tools
# JAX's build of XLA, which compiles for an H100 with no GPU. It needs Python 3.12, and 1.3 GB.
JAX := $(MATRIX)/jax
LIBRARY := tf_flowext/_src/native/libflowext.so
NATIVE_SOURCES := custom_ops/build.py custom_ops/exports.map \
	$(shell find custom_ops/cpu custom_ops/glue custom_ops/ops -name '*.cc' -o -name '*.h')
# The tests draw with Graphviz. Where it is not installed, they get conda-forge's.
GRAPHVIZ_ENV := .venv-graphviz
DOT := $(or $(shell command -v dot),$(GRAPHVIZ_ENV)/path/dot)
export PATH := $(PATH):$(CURDIR)/$(GRAPHVIZ_ENV)/path
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist worksteal
# The newest TensorFlow has no TF-TRT, so it partitions in the oldest.
TRT := TF_FLOWEXT_TRT_PYTHON=$(CURDIR)/$(OLDEST)/bin/python
# The oldest environment has no copy of the package, and some tests start Python in another folder.
OLDEST_PYTEST = PYTHONPATH=$(CURDIR) $(OLDEST)/bin/python $(PYTEST)
# A second run of the same property tests tries fewer random cases.
FEW := TF_FLOWEXT_TEST_EXAMPLES=$(or $(TF_FLOWEXT_TEST_EXAMPLES),5)
# The tests import a small part of what is installed, and start many processes. So Python compiles
# a module when it is first imported, and keeps the result.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo test test-newest test-oldest test-full test-thorough lint bench cuda-check clean
.PHONY: dry-run environments graphviz wheel matrix test-install docs test-docs programs test-tftrt

demo: $(VENV)/demo.stamp $(LIBRARY)
	@$(VENV)/bin/tf-flowext demo $(ARGS)

# Both at once. The tests themselves use every core, so they run in turn.
environments:
	@$(MAKE) --no-print-directory -s -j2 $(VENV)/test.stamp $(OLDEST)/test.stamp

graphviz: $(DOT)

test: environments test-newest test-oldest

test-newest: $(VENV)/test.stamp $(OLDEST)/test.stamp $(LIBRARY) | graphviz
	$(TRT) $(VENV)/bin/python $(PYTEST)

# The library that was built above, unchanged, on the oldest supported TensorFlow.
test-oldest: $(OLDEST)/test.stamp $(LIBRARY) | graphviz
	$(FEW) $(OLDEST_PYTEST) tests/kernels tests/head tests/keras tests/host \
		tests/seams tests/tensorrt \
		tests/jobs/test_partial_fc.py tests/placement/test_head.py \
		--ignore tests/kernels/test_fast_scores.py

test-full: test-thorough test-docs matrix test-install dry-run

test-thorough: $(VENV)/test.stamp $(OLDEST)/test.stamp $(LIBRARY) | graphviz
	$(OLDEST_PYTEST) --thorough
	$(TRT) $(VENV)/bin/python $(PYTEST) --thorough

# TensorFlow's own TF-TRT tests. TENSORFLOW names a checkout, and without it they are cloned.
TFTRT_TESTS = -m tools.tftrt_tests $(if $(TENSORFLOW),--checkout '$(TENSORFLOW)') $(ARGS)
test-tftrt: $(VENV)/test.stamp $(OLDEST)/test.stamp
	$(OLDEST)/bin/python $(TFTRT_TESTS)
	$(TRT) $(VENV)/bin/python $(TFTRT_TESTS)

wheel: dist/wheel.stamp

matrix: dist/wheel.stamp
	$(TOOLS)/bin/python -m tools.matrix $(LANES)

test-install: dist/wheel.stamp
	$(TOOLS)/bin/python -m tools.routes $(ROUTES)

dry-run: $(VENV)/test.stamp $(JAX)/jax.stamp $(LIBRARY)
	$(VENV)/bin/python -m tools.dry_run $(JAX)/bin/python $(ARGS)

# Always from nothing: an incremental build would not repeat its warnings, or see a new export.
docs: $(VENV)/docs.stamp
	rm -rf build/site build/doctrees
	$(VENV)/bin/python -m sphinx --quiet --fail-on-warning --doctree-dir build/doctrees docs build/site
	@echo 'The site is at build/site/index.html'

test-docs: docs $(VENV)/test.stamp
	$(VENV)/bin/python -m pytest -q tests/docs/built_site.py

lint: $(VENV)/test.stamp
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/bench.stamp $(LIBRARY)
	@$(VENV)/bin/python -m benchmarks $(ARGS)

# OneFlow's published programs, which it clones from GitHub.
programs: $(VENV)/test.stamp $(LIBRARY)
	$(VENV)/bin/python $(INSTALL) easydict opencv-python-headless pandas
	$(VENV)/bin/python -m tools.programs $(ARGS)

# Needs nvcc and a C++ compiler, and no virtual environment.
cuda-check:
	@$(MAKE) --no-print-directory -s -C custom_ops/cuda/check

# Installs nothing: it uses whichever of TensorFlow, PyTorch and JAX the machine has.
.PHONY: gpu-report gpu-steps
gpu-report:
	@$(PYTHON) -m tools.gpu_report $(ARGS)

gpu-steps: $(VENV)/test.stamp
	@$(VENV)/bin/python -m tools.gpu_report.tensorflow_steps export build/gpu-steps $(ARGS)

clean:
	rm -rf $(VENV) $(OLDEST) $(BAZEL_ENV) $(GRAPHVIZ_ENV) $(LIBRARY) .venv-matrix build dist *.egg-info

$(VENV)/bin/python $(OLDEST)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

# Installing the package also compiles the library.
$(VENV)/%.stamp: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python $(INSTALL) --editable '.[$*]'
	@touch $@

# This one runs the package from the checkout, so that nothing is compiled again.
$(OLDEST)/test.stamp: Makefile | $(OLDEST)/bin/python
	$(OLDEST)/bin/python $(INSTALL) tensorflow==2.15.1 tensorflow-addons==0.23.0 \
		hypothesis matplotlib pillow pytest pytest-xdist scikit-learn scipy tqdm \
		onnx==1.17.0 onnxruntime 'setuptools>=70.1' tf2onnx
	@touch $@

# Only `dot` goes on PATH, and not the programs of the libraries that come with it.
$(GRAPHVIZ_ENV)/path/dot:
	@command -v micromamba > /dev/null || \
		{ echo 'the tests need Graphviz (apt-get install graphviz), or micromamba to install it' >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(GRAPHVIZ_ENV) -c conda-forge graphviz
	mkdir -p $(@D) && ln -s ../bin/dot $@

$(TOOLS)/tools.stamp: Makefile
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/python -m pip install --quiet --upgrade mypy pip uv \
		'auditwheel>=6.4; sys_platform == "linux"' 'patchelf; sys_platform == "linux"'
	@touch $@

$(JAX)/jax.stamp: $(TOOLS)/tools.stamp tools/dry_run_environment.py
	$(TOOLS)/bin/python -m tools.dry_run_environment $(JAX)
	@touch $@

dist/wheel.stamp: $(TOOLS)/tools.stamp pyproject.toml setup.py MANIFEST.in README.md tools/wheel.py \
		tools/old_symbols.h $(shell find tf_flowext custom_ops -type f ! -name '*.pyc' ! -name '*.so')
	$(TOOLS)/bin/python -m tools.wheel
	@touch $@

# Without a compiler the stock ops serve, and the package says so.
$(LIBRARY): $(NATIVE_SOURCES)
	-$(PYTHON) custom_ops/build.py $@

include custom_ops/tests/native.mk
