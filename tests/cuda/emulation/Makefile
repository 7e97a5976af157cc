# Builds the real CUDA sources for the CPU. The tests call this, with BUILD set.
EMULATION := $(abspath $(dir $(lastword $(MAKEFILE_LIST))))
include $(EMULATION)/../../../custom_ops/cuda/check/Makefile

EMULATED := $(BUILD)/emulated
HOST := $(CXX) -I$(EMULATION) $(FLAGS) $(BASELINE) -fPIC -fno-strict-aliasing
STRICT := -O1 -Wall -Wextra -Wno-unknown-pragmas
# A misaligned vector, which faults on a GPU, or an index that overflows ends the program.
TRAPS := -fsanitize=alignment,signed-integer-overflow,integer-divide-by-zero,shift,bounds \
	-fsanitize-undefined-trap-on-error
STAND_INS := $(shell find $(EMULATION) -name '*.h')
RUNTIME := $(EMULATED)/emulator.o $(KERNELS:%=$(EMULATED)/%.o)
PROGRAM := $(RUNTIME) $(CHECKS:%=$(EMULATED)/check/%.o) $(REFERENCE)

.SECONDARY:

$(EMULATED)/cuda-check: $(PROGRAM)
	$(CXX) -pthread $^ -o $@

# The program, with the kernel KERNEL built from the changed copies of sources in the folder MUTANT.
$(MUTANT)/cuda-check: $(PROGRAM)
	$(subst -I$(SOURCES),-I$(MUTANT) -I$(SOURCES),$(HOST)) $(TRAPS) -x c++ $(MUTANT)/cuda/$(KERNEL).cu \
		-x none $(filter-out $(EMULATED)/$(KERNEL).o,$^) -pthread -o $@

$(EMULATED)/tensorflow-%.so: $(SOURCES)/cuda/glue/ops.cc $(RUNTIME) $(HEADERS) $(STAND_INS)
	$(HOST) -DNDEBUG -w $(TF_COMPILE_FLAGS) -shared $< $(RUNTIME) $(TF_LINK_FLAGS) \
		-Wl,--version-script=$(SOURCES)/exports.map -o $@

$(EMULATED)/emulator.o: $(EMULATION)/emulator.cc $(STAND_INS)
	@mkdir -p $(@D)
	$(HOST) $(STRICT) -c $< -o $@

$(EMULATED)/%.o: $(SOURCES)/cuda/%.cu $(HEADERS) $(STAND_INS)
	@mkdir -p $(@D)
	$(HOST) $(STRICT) $(TRAPS) -x c++ -c $< -o $@

$(EMULATED)/check/%.o: $(SOURCES)/cuda/check/%.cc $(HEADERS) $(STAND_INS)
	@mkdir -p $(@D)
	$(HOST) $(STRICT) -c $< -o $@
