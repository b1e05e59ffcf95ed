# The kernel's fuzzer and sanitizer runs. Run them from the repository's root. The fuzzer needs clang.

PYTHON ?= python3
VENV_READY ?=
CLANG ?= clang++
FUZZ_SECONDS ?= 600

KERNEL_BUILD := build/kernel
KERNEL_HEADERS := $(wildcard server/kernel/*.h)
SANITIZE := -std=c++20 -O1 -g1 -pthread -fno-omit-frame-pointer -fsanitize=address,undefined \
	-fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
FUZZ := $(KERNEL_BUILD)/fuzzer -max_len=160 -len_control=0 -artifact_prefix=$(KERNEL_BUILD)/ -print_final_stats=1 \
	-print_funcs=0

.PHONY: fuzz fuzz-briefly test-sanitized

# Tracing comparisons would slow the fuzzer several times over, and there are no magic numbers to find.
$(KERNEL_BUILD)/fuzzer: $(wildcard server/kernel/fuzz/*) $(KERNEL_HEADERS)
	mkdir -p $(@D)
	$(CLANG) $(SANITIZE) -fsanitize=fuzzer -fno-sanitize-coverage=trace-cmp server/kernel/fuzz/target.cpp -o $@

$(KERNEL_BUILD)/_native.so: server/kernel/binding.cpp $(KERNEL_HEADERS) | $(VENV_READY)
	mkdir -p $(@D)
	$(CXX) $(SANITIZE) -shared -fPIC -fvisibility=hidden $$($(PYTHON) -m pybind11 --includes) $< -o $@

fuzz: $(KERNEL_BUILD)/fuzzer ## Fuzz the kernel against a plain reference for FUZZ_SECONDS
	mkdir -p $(KERNEL_BUILD)/corpus
	$(FUZZ) -max_total_time=$(FUZZ_SECONDS) $(KERNEL_BUILD)/corpus

fuzz-briefly: $(KERNEL_BUILD)/fuzzer
	$(FUZZ) -seed=1 -runs=3000 -verbosity=0

# The tests run on a copy of the package that has the sanitized extension in place of the usual one.
# Python does not free everything at exit, so leaks are left to the fuzzer.
test-sanitized: $(KERNEL_BUILD)/_native.so ## Test the kernel and its binding under ASan and UBSan
	rm -rf $(KERNEL_BUILD)/tokend
	cp -R server/tokend $(KERNEL_BUILD)/
	rm -f $(KERNEL_BUILD)/tokend/text/backends/kernel/*.so
	cp $(KERNEL_BUILD)/_native.so $(KERNEL_BUILD)/tokend/text/backends/kernel/
	export PYTHONPATH=$(KERNEL_BUILD) ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" && \
	$(PYTHON) -c "from tokend.text.backends.kernel import _native as n; assert '$(KERNEL_BUILD)' in n.__file__" && \
	$(PYTHON) -m pytest -q -n 2 --capture=sys tests/text/backends/kernel -k \
		"not (gemma or gptoss or deepseek4 or corpus or install)"
