"""run.py: run jobs on this machine. --mem and --config are accepted and ignored."""

import queue
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from bwe.jobs import get_cpu_count
from bwe.jobs.gpus import list_visible_gpus
from bwe.jobs.request import JobRequest
from bwe.util.options import require_choice

_COUNT_OPTIONS = ("--max-jobs-run", "--num-threads", "--gpu")


def launch_jobs(arguments: Sequence[str]) -> None:
    """Run the jobs that `arguments` describe, and wait for all of them."""
    request = JobRequest.parse(arguments)
    for name in (*request.options, *request.flags[:1]):
        require_choice("an option of run.py", name, (*_COUNT_OPTIONS, "--mem", "--config"))
    max_running_jobs, thread_count, gpus_per_job = map(request.get_int_option, _COUNT_OPTIONS)
    gpus = list_visible_gpus() if gpus_per_job else []
    if gpus_per_job and not gpus:
        print(
            "note: no GPU is visible on this machine, so the jobs run on the CPU", file=sys.stderr
        )
    slot_count = max_running_jobs or (
        len(gpus) // gpus_per_job if gpus else get_cpu_count() // (thread_count or 1)
    )
    slots: queue.Queue[int] = queue.Queue()
    for slot in range(max(slot_count, 1)):
        slots.put(slot)

    def run_job(job_index: int) -> int:
        slot = slots.get()
        gpu_indices = range(slot * gpus_per_job, (slot + 1) * gpus_per_job) if gpus else ()
        try:
            return request.run_job(job_index, [gpus[index % len(gpus)] for index in gpu_indices])
        finally:
            slots.put(slot)

    with ThreadPoolExecutor(slots.qsize()) as pool:
        request.require_success(list(pool.map(run_job, request.jobs)))
