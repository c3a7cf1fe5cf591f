#!/usr/bin/env python3
"""The local $cmd. Source path.sh first."""

import sys

from bwe.errors import exit_on_error
from bwe.jobs.local import launch_jobs

with exit_on_error():
    launch_jobs(sys.argv[1:])
