PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := "$(BIN)/pip" install --quiet --constraint constraints.txt --editable
MYPY := .ci/typecheck "$(BIN)/mypy" --config-file ../pyproject.toml
SITE := import site; print(site.getsitepackages()[0])
export ORT_DISABLE_TELEMETRY := 1

.PHONY: help demo voice test test-cluster test-generate test-installs test-torch test-triton lint format bench image-test docker-lint constraints

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 15

demo: .venv/.examples ## Serve the embed example and rank sentences against a query
	"$(BIN)/python" configs/embed/demo.py

voice: .venv/.voice models/smollm2-fp32 ## Export a chat model, and answer a spoken question aloud
	"$(BIN)/python" configs/voice/demo.py $(ARGS)

test: lint ## Run the checks and the main tests
	"$(BIN)/pytest" --numprocesses 2 --dist loadfile --durations 10 \
		--ignore tests/ray --ignore tests/packaging/test_install.py $(ARGS)

test-cluster: .venv/.dev ## Test on Ray, up to a cluster of three nodes in network namespaces
	"$(BIN)/pytest" --durations 3 tests/ray $(ARGS)

test-generate: .venv/.dev .venv/export/.installed models/smollm2-fp32 ## Test the real chat and speech models
	"$(BIN)/pytest" tests/real_models $(ARGS)

test-torch: .venv/torch/.installed ## Test with torch, TVM and OpenVINO, in an environment of their own
	.venv/torch/bin/python -P -m pytest tests/with_torch $(ARGS)

test-installs: .venv/.dev ## Test the wheel, the README's commands, the lower bounds and the newest Python
	"$(BIN)/pytest" --numprocesses 2 --dist load --durations 3 -ra tests/packaging/check_environments.py $(ARGS)
	"$(BIN)/pytest" tests/packaging/test_install.py $(ARGS)

test-triton: .venv/.dev ## Compare with a real Triton, which it installs for the benchmarks too
	triton=$$(cd benchmarks && "$(BIN)/python" -m harness.environments triton) && \
	STAGEWISE_TEST_TRITON=$$triton "$(BIN)/pytest" --numprocesses 2 -m real_triton \
		tests/importers tests/inference $(ARGS)

lint: .venv/.dev ## Check style, types, import rules and generated stubs
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	$(MYPY) -p stagewise
	@# One folder at a time, since the examples' files share names.
	for folder in $(sort $(dir $(wildcard configs/*/*.py))) docker; do $(MYPY) ../$$folder || exit; done
	.ci/typecheck "$(BIN)/lint-imports" --no-logo --no-cache ../pyproject.toml
	.ci/stubs --check

format: .venv/.dev ## Fix what ruff can
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format

bench: .venv/torch/.installed ## Compare with Triton, mosec, LitServe and Ray
	"$(BIN)/python" benchmarks/compare.py $(ARGS)

image-test: .venv/.examples ## Build the CPU image, serve from it, call it and stop it
	"$(BIN)/python" docker/image_test.py $(if $(BASE),--base "$(BASE)")

docker-lint: ## Lint and validate docker/ (docs/deployment.md lists the tools)
	hadolint docker/Dockerfile docker/Dockerfile.cuda
	docker-compose --file docker/compose.yaml config --quiet
	promtool check config docker/prometheus.yaml
	kubernetes-validate --strict docker/kubernetes/*.yaml

constraints: ## Pin every dependency again, at the newest versions that fit together
	$(PYTHON) .ci/pin.py

# Each stamp is as new as its last install, so pip runs only when the requirements change.
.venv/.examples: pyproject.toml constraints.txt | .venv/bin/pip
	$(INSTALL) ".[examples]"
	@touch $@

.venv/.voice: pyproject.toml constraints.txt | .venv/bin/pip
	$(INSTALL) ".[examples,generate,voice]"
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/bin/pip
	$(INSTALL) ".[examples,dev]"
	@# Alone, since it would hold tokenizers below 1.0 for calls that the tests do not make.
	"$(BIN)/pip" install --quiet --no-deps cohere==7.4.0
	@touch .venv/.examples $@

# It also sees the packages of .venv, so only the large runtimes are installed here.
.venv/torch/.installed: .venv/.dev Makefile
	"$(BIN)/python" -m venv --without-pip .venv/torch
	echo "import site; site.addsitedir('$$("$(BIN)/python" -c '$(SITE)')')" \
		> "$$(.venv/torch/bin/python -c '$(SITE)')/development.pth"
	.venv/torch/bin/python -m pip install --quiet --no-compile --constraint constraints.txt \
		torch==2.13.0 apache-tvm==0.27.0.post1 apache-tvm-ffi==0.1.16
	@# Compiles the part of them that the tests import, which is quicker than pip's compiling all.
	PYTHONDONTWRITEBYTECODE= .venv/torch/bin/python -P -c 'import torch._dynamo, torch._export.serde.serialize, tvm.relax'
	@touch $@

# Apart from .venv, since transformers needs an older tokenizers. It borrows the torch of .venv/torch, if there is one.
.venv/export/.installed: | .venv/bin/pip
	"$(BIN)/python" -m venv .venv/export
	cd .venv/export && site=$$(echo lib/python*/site-packages) && echo "$(CURDIR)/.venv/torch/$$site" > $$site/torch.pth
	grep -v '^tokenizers=' constraints.txt > .venv/export/constraints.txt
	.venv/export/bin/pip install --quiet --no-compile --constraint .venv/export/constraints.txt \
		gguf==0.19.0 onnx-ir onnxruntime-genai==0.18.0 torch==2.13.0 transformers==5.27.1
	@touch $@

# models/smollm2-fp32 or models/smollm2-int4
models/smollm2-%: | .venv/export/.installed
	HF_HUB_DISABLE_TELEMETRY=1 .venv/export/bin/python -m onnxruntime_genai.models.builder \
		-m HuggingFaceTB/SmolLM2-135M-Instruct -p $* -e cpu -o models/partial-$* -c models/downloads \
		--extra_options hf_token=false > .venv/export/$*.log 2>&1 || { tail -20 .venv/export/$*.log; false; }
	mv models/partial-$* $@

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
