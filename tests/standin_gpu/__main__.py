"""`python -m tests.standin_gpu COMMAND...` runs a command on stand-in GPUs, and lists its events.

It exits with 1 if the command fails, or after any fault or hazard.
"""

import os
import subprocess
import sys
import tempfile

from tests.standin_gpu import read_log, variables

with tempfile.TemporaryDirectory() as log:
    status = subprocess.run(sys.argv[1:], env=os.environ | variables(log)).returncode
    events = read_log(log)
print(events)
sys.exit(bool(status or events.problems))
