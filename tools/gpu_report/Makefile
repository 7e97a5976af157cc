# Builds the checks and the launchers' library in BUILD, for a GPU or for the emulation.
REPORT := $(abspath $(dir $(lastword $(MAKEFILE_LIST))))
include $(REPORT)/../../tests/cuda/emulation/Makefile

EXPORTS := --version-script=$(SOURCES)/exports.map

.PHONY: device emulation
device: $(DEVICE_BUILD)/cuda-check $(DEVICE_BUILD)/launchers.so
emulation: $(EMULATED)/cuda-check $(EMULATED)/launchers.so

$(DEVICE_BUILD)/launchers.so: $(REPORT)/launchers.cc $(KERNELS:%=$(DEVICE_BUILD)/%.o)
	$(NVCC) -ccbin $(CXX) $(FLAGS) $(GENCODE) -shared -Xcompiler=-fPIC -Xlinker=$(EXPORTS) $^ -o $@

$(EMULATED)/launchers.so: $(REPORT)/launchers.cc $(RUNTIME)
	$(HOST) $(STRICT) -shared -Wl,$(EXPORTS) $^ -o $@
