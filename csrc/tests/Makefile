# Builds and runs kernels_test.cpp. The top-level targets `asan` and `neon` set the variables.
MAKEFLAGS += --no-builtin-rules  # or make would try to build the included .d files
CSRC := $(dir $(lastword $(MAKEFILE_LIST)))..
FLAGS := -std=c++17 -ffp-contract=off -Wall -Wno-psabi -pthread -I$(CSRC) -MMD $(FLAGS_EXTRA)
OBJECTS := $(addprefix $(OUT)/,$(addsuffix .o,kernels_test emulated_cuda dispatch memory parallel portable wide $(SETS)))
vpath %.cpp $(CSRC)/cpu $(CSRC)/tests

.PHONY: run
run: $(OUT)/kernels_test
	$(RUNNER) $<

$(OUT)/kernels_test: $(OBJECTS)
	$(CXX) $(FLAGS) $^ -o $@

$(OUT)/%.o: %.cpp | $(OUT)
	$(CXX) $(FLAGS) -c $< -o $@

$(OUT)/%.o: target.cpp | $(OUT)
	$(CXX) $(FLAGS) -DMOEFAST_TARGET=$* -DMOEFAST_$(shell echo $* | tr a-z A-Z) -c $< -o $@

$(OUT):
	mkdir -p $@

-include $(OBJECTS:.o=.d)
