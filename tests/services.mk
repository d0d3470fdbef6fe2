# The suites that run against real services.

SGLANG := .tools/sglang
MINIO := $(or $(shell command -v minio),.tools/minio/bin/minio)
REAL_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# Started as a user would, SGLang binds one port on every interface, so its suite gets a network that has only loopback.
LOOPBACK_ONLY := unshare $(if $(filter 0,$(shell id -u)),-n,-rn) sh -c 'ip link set lo up && exec "$$@"' sh

.PHONY: test-sglang test-install

# Without cached bytecode, each of SGLang's processes compiles thousands of modules again.
test-sglang: export PYTHONDONTWRITEBYTECODE :=
test-sglang: $(MINIO) $(SGLANG)/installed ## Test against real SGLang and MinIO on the CPU (Linux; installs 10 GB)
	$(SGLANG)/bin/python -c 'import huggingface_hub as hub; hub.snapshot_download("$(REAL_MODEL)", ignore_patterns="*/*")'
	PATH="$(abspath $(dir $(MINIO))):$$PATH" $(LOOPBACK_ONLY) $(SGLANG)/bin/pytest -q -m sglang --disable-warnings tests/services

test-install: $(INSTALLED) ## Test the package as installed from a wheel and from git
	TORCH='$(TORCH)' $(BIN)/pytest -q -m install tests/services

# SGLang pins its own torch and transformers. On a CPU it imports one function from vLLM, and nothing that vLLM needs.
$(SGLANG)/installed: pyproject.toml
	$(PYTHON) -m venv $(SGLANG)
	$(SGLANG)/bin/pip install -q uv
	$(SGLANG)/bin/uv pip install -q -p $(SGLANG) --prerelease=allow sglang==0.5.23 -e '.[train]' pytest hypothesis
	$(SGLANG)/bin/uv pip install -q -p $(SGLANG) --no-deps --only-binary :all: vllm==0.36.0 dflash==0.1.0 trl==1.21.0
	touch $@

.tools/minio/bin/minio:
	@command -v micromamba >/dev/null || { echo "This suite needs MinIO. Put minio on PATH, or micromamba to fetch it."; exit 2; }
	micromamba create -q -y -p $(CURDIR)/.tools/minio -c conda-forge minio-server
