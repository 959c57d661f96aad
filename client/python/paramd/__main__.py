"""`python -m paramd FLAGS` runs the daemon that comes with the package."""

import os
import sys

from paramd._library import native_file

os.execv(native_file("bin/paramd"), ["paramd", *sys.argv[1:]])
