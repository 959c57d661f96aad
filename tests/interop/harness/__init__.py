"""What the interop tests share. Importing it quietens TensorFlow and keeps it off the network."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["NO_GCE_CHECK"] = "true"
