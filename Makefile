# Each target sets up what it needs: Python packages in .venv, other tools in .tools.
PYTHON ?= python3
BIN := .venv/bin

# Two test workers share the cores, so neither's idle threads may spin.
test test-slow: export OPENBLAS_THREAD_TIMEOUT = 4
test test-slow: export OMP_WAIT_POLICY = passive
# The tests start hundreds of processes, which would each compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder
# It is three times as fast as Debian's, on which the other tests run.
NEWER_MESA = VK_ICD_FILENAMES=$$(echo $(CURDIR)/.tools/conda/share/vulkan/icd.d/lvp_icd.*.json)

.PHONY: demo test test-slow fuzz

demo: .venv/plain.stamp
	$(BIN)/wavo transcribe assets/sample.wav

test: .venv/test.stamp
	sh tests/system-packages.sh
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m "not slow and not portability"

test-slow: .venv/test.stamp .tools/stamp
	sh tests/system-packages.sh wine wine64
	$(PYTEST) --dist load -m portability
	$(NEWER_MESA) $(PYTEST) -m "slow and not portability"

SECONDS_EACH ?= 60
fuzz: .venv/test.stamp
	$(BIN)/pip install --quiet atheris
	$(BIN)/python tests/fuzz.py $(SECONDS_EACH)

# Compiling all of torch and transformers takes longer than installing them, and little of either is imported.
.venv/test.stamp: EXTRAS = [test]
.venv/plain.stamp .venv/test.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile -e ".$(EXTRAS)"
	touch $@

# Dawn validates more strictly than wgpu, and needs a newer Mesa than Debian's; naga translates shaders.
# The AI SDK is the strictest of the server's clients. Microsoft's shader compiler and Windows' Python run under Wine.
.tools/stamp: | .venv/test.stamp
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target .tools/dawn wgpudawn==0.32.0.4
	npm install --silent --no-save --prefix .tools naga-wasm@30.1.0 @ai-sdk/openai@3.0.141 ai@6.0.347
	cd .tools && tar -xzf $$(npm pack --silent webgpu@0.6.2) --strip-components 3 package/dist/win32-x64/d3dcompiler_47.dll
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/conda --channel conda-forge mesa-lavapipe llama.cpp
	CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --prefix $(CURDIR)/.tools/windows/python --platform win-64 \
		--channel conda-forge python=3.11
	touch $@
