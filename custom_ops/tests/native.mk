# The Makefile's targets for other builds of the native code.
.PHONY: test-kernels sanitize sanitize-address sanitize-thread test-neon
.PHONY: test-bazel test-bazel-kernels

KERNEL_TESTS := $(PYTHON) custom_ops/tests/run.py --only '$(ONLY)'
BAZEL_ENV := .venv-bazel

test-full: sanitize test-neon test-bazel

test-kernels:
	$(KERNEL_TESTS) build/kernels

sanitize: sanitize-address sanitize-thread

sanitized = CXXFLAGS='-O1 -g1 -fsanitize=$(1) -fno-sanitize-recover=all' LDFLAGS=-fsanitize=$(1)
ADDRESS := address,undefined,float-cast-overflow

# Python is not built with the sanitizer, so its runtime is preloaded, with the C++ runtime whose
# exceptions it intercepts. Python and TensorFlow leak by design.
sanitize-address: $(VENV)/test.stamp
	$(call sanitized,$(ADDRESS)) $(KERNEL_TESTS) build/address --library
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		TF_FLOWEXT_LIBRARY=$(CURDIR)/build/address/libflowext.so $(VENV)/bin/python -m pytest -q \
		--capture=sys tests/kernels/test_fuzzing.py tests/kernels/test_raw_ops.py

sanitize-thread:
	$(call sanitized,thread) $(KERNEL_TESTS) build/thread

# On Debian: apt-get install g++-aarch64-linux-gnu qemu-user
test-neon:
	CXX=aarch64-linux-gnu-g++ LDFLAGS=-static $(KERNEL_TESTS) build/neon --emulator qemu-aarch64

BAZEL ?= $(shell command -v bazel)
ifeq ($(BAZEL),)
BAZEL := JAVA_HOME=$(CURDIR)/$(BAZEL_ENV)/lib/jvm $(BAZEL_ENV)/bin/bazel
test-bazel-kernels: $(BAZEL_ENV)/bin/bazel
endif

# --batch leaves no server behind.
test-bazel-kernels:
	$(BAZEL) --batch test //custom_ops:all $(BAZEL_FLAGS)

# Bazel has tested the kernels. These tests show that its library loads, and has every op.
test-bazel: test-bazel-kernels $(VENV)/test.stamp
	$(FEW) TF_FLOWEXT_LIBRARY=$(CURDIR)/build/bazel-bin/custom_ops/libflowext.so \
		$(VENV)/bin/python -m pytest -q tests/kernels/test_raw_ops.py

$(BAZEL_ENV)/bin/bazel:
	@command -v micromamba > /dev/null || \
		{ echo 'test-bazel needs bazel 7.7.1 on PATH, or micromamba to install it' >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(BAZEL_ENV) -c conda-forge bazel=7.7.1
