#!/usr/bin/env python3
"""The $cmd for Grid Engine. Source path.sh first."""

import sys

from bwe.errors import exit_on_error
from bwe.jobs.grid import launch_jobs

with exit_on_error():
    launch_jobs("sge", sys.argv[1:])
