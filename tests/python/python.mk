.PHONY: test-python torch-env

# A sanitised libparamd needs ASan's runtime loaded first. PyTorch and pip would only try the same C again, slowly.
PYTHON_TEST_ENV_asan = LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) ASAN_OPTIONS=$(ASAN_OPTIONS):detect_leaks=0:malloc_context_size=0
PYTHON_TEST_ARGS_asan = --ignore tests/python/test_torch.py --ignore tests/python/test_install.py

torch-env:
	@deploy/python-env torch >/dev/null

test-python: all torch-env ## run the tests of the Python package and of embedding tables; ARGS goes to pytest
	$(PYTHON_TEST_ENV_$(MODE)) PARAMD_BUILD=$(BUILD) TEST_ENV=torch tests/run-pytest tests/python $(PYTHON_TEST_ARGS_$(MODE)) $(ARGS)

test: test-python
lint: torch-env
