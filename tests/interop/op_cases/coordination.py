from harness.differential import covered_by

covered_by(
    "test_queues.py",
    *(f"{kind}QueueV2" for kind in ("FIFO", "PaddingFIFO", "RandomShuffle")),
    *(f"Queue{op}V2" for op in ("Enqueue", "EnqueueMany", "Dequeue", "DequeueMany", "DequeueUpTo")),
    *(f"Queue{op}V2" for op in ("Close", "Size", "IsClosed")),
)
covered_by(
    "test_accumulators.py",
    *(f"{form}ConditionalAccumulator" for form in ("", "Resource", "Sparse")),
    *(f"{form}Accumulator{op}Gradient" for form in ("", "Resource", "Sparse") for op in ("Apply", "Take")),
    *(f"{form}Accumulator{op}" for form in ("", "Resource") for op in ("SetGlobalStep", "NumAccumulated")),
)
covered_by("test_coordination.py", "MutexV2", "MutexLock", "ConsumeMutexLock")
TABLES = ("HashTable", "MutableHashTable", "MutableHashTableOfTensors", "MutableDenseHashTable")
covered_by(
    "test_tables.py",
    *(f"{table}V2" for table in TABLES),
    *(f"Anonymous{table}" for table in TABLES),
    *(f"LookupTable{op}V2" for op in ("Find", "Insert", "Remove", "Import", "Export", "Size")),
    "InitializeTableV2",
    "InitializeTableFromTextFileV2",
)
