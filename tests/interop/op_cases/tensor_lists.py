from harness.differential import covered_by, declarations

covered_by("test_tensor_lists.py", *(op for op in declarations() if "TensorList" in op or op.startswith("Optional")))
