"""Time one side of one row: python -m speed.side MODULE:FUNCTION JOB_FILE RESULT_FILE."""

import gc
import json
import resource
import sys
import time
from pathlib import Path
from pkgutil import resolve_name

from speed.job import Job


def main(function: str, job_path: str, result_path: str) -> None:
    job = Job.model_validate_json(Path(job_path).read_bytes())
    prepare_side = resolve_name(function)
    on_gpu = job.on_gpu and job.row != "score"
    if on_gpu:
        import torch

        prepare_side(job).run()  # CUDA's libraries load on first use. The model is then reloaded.
        gc.collect()
    side = prepare_side(job)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    side.run()
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if on_gpu:
        torch.cuda.synchronize()
        peak_bytes = torch.cuda.max_memory_allocated()
    seconds = time.perf_counter() - start
    result = {"seconds": seconds, "gb": peak_bytes / 1e9, "settings": side.config}
    Path(result_path).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
