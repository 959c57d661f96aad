# How the suites are cut into parts that run side by side. A new test file falls into a part by its name.

# pytest uses one core, and many tests mostly wait, so four parts keep two cores busy. All run, whichever fail.
RUN_PARTS = --keep-going --output-sync=target -j4

# ---- What the sanitisers leave out ----

# These are about PyTorch, pip, the browser and the tests' own tools.
LEFT_OUT_asan := tests/python/test_torch% tests/python/test_install.py \
	$(patsubst %,tests/interop/test_%.py,status_page harness layers)
# These jobs mostly run TensorFlow's Python. The op cases reach their kernels, and other jobs their services.
LEFT_OUT_asan += $(patsubst %,tests/interop/test_%.py,keras models sparse_features)
# tests/lib/table_outage_test.c cuts the same connections.
LEFT_OUT_asan += tests/python/test_exactly_once.py
# Two more such jobs, and a test of how much memory is used.
DESELECTED_asan := tests/interop/test_elementwise.py::test_graphs_that_the_optimiser_has_fused \
	tests/interop/test_default_access.py::test_a_keras_job_trains_with_no_flag_while_an_outsider_is_refused \
	tests/python/test_on_disk.py::test_four_times_the_budget_trains_and_survives_a_kill

# CI has time for about half of the rest. These bring bad input, fail calls halfway, or end what is still in use.
CORE_FILES := $(patsubst %,tests/interop/test_%.py,bad_input checkpoint_safety cluster_calls collective_faults \
	coordination_service eager_service files follow_calls functions lifetime native ops queues s3_faults star \
	stored_tables table_calls tensor_lists worker_service)
CORE_FILES += $(patsubst %,tests/python/test_%.py,client cluster_failover embedding followers save_faults teams wal_faults)

chosen_of = $(if $(ONLY_CORE),$(filter $(CORE_FILES),$(1)),$(1))
test_files = $(filter-out $(LEFT_OUT_$(MODE)),$(call chosen_of,$(sort $(wildcard $(1)))))

# ---- The parts ----

FILES_interop-ops := tests/interop/test_ops.py
FILES_interop-jobs := $(call test_files,$(patsubst %,tests/interop/test_%.py,jobs keras models sparse_features strategy*))
OTHER_INTEROP_FILES := $(filter-out $(FILES_interop-ops) $(FILES_interop-jobs),$(call test_files,tests/interop/test_*.py))
FILES_interop-a-l := $(filter $(wildcard tests/interop/test_[a-l]*.py),$(OTHER_INTEROP_FILES))
FILES_interop-m-z := $(filter-out $(FILES_interop-a-l),$(OTHER_INTEROP_FILES))

FILES_python-torch := $(call test_files,tests/python/test_torch*.py)
FILES_python-clusters := $(call test_files,tests/python/test_cluster*.py)
OTHER_PYTHON_FILES := $(filter-out $(FILES_python-torch) $(FILES_python-clusters),$(call test_files,tests/python/test_*.py))
FILES_python-a-r := $(filter $(wildcard tests/python/test_[a-r]*.py),$(OTHER_PYTHON_FILES))
FILES_python-s-z := $(filter-out $(FILES_python-a-r),$(OTHER_PYTHON_FILES))

# The names of those parts that have files in this mode.
parts = $(foreach part,$(1),$(if $(FILES_$(part)),part-$(part)))

INTEROP_PARTS := $(call parts,interop-m-z interop-a-l interop-ops interop-jobs)
PYTHON_PARTS := $(call parts,python-s-z python-torch python-a-r python-clusters)

# The long parts start first, so that the short ones fill the end. TensorFlow is not built with the sanitisers, so it
# cannot load a sanitised op library.
ALL_PARTS := $(if $(filter opt,$(MODE)),test-tensorflow) \
	$(call parts,python-s-z interop-m-z interop-a-l python-torch python-a-r interop-ops python-clusters interop-jobs) \
	test-lib test-unit test-simulation

.PHONY: $(INTEROP_PARTS) $(PYTHON_PARTS)

$(INTEROP_PARTS): part-%:
	@echo "---- $*" && $(INTEROP_PYTEST) $(FILES_$*) $(addprefix --deselect ,$(DESELECTED_$(MODE)))

$(PYTHON_PARTS): part-%:
	@echo "---- $*" && $(PYTHON_PYTEST) $(FILES_$*) $(addprefix --deselect ,$(DESELECTED_$(MODE)))
