"""Run by test_verl_parts.py in a separate process, because verl patches transformers."""

import json
import sys
from pathlib import Path

from speed.job import Job
from speed.verl_update import prepare_update

from foresight_train.models.manifest import read_model_manifest
from foresight_train.models.vlm import Vlm

model, data, output_path = sys.argv[1:]
format = read_model_manifest(model).format.model_dump()
options = {"format": format, "scene_count": 2, "group_size": 4, "bf16": False, "on_gpu": False}
job = Job(row="", model=model, data=data, scratch_directory=Path(output_path).parent, **options)
image_counts, forward = [], Vlm.forward
Vlm.forward = lambda vlm, packed: image_counts.append(len(packed.images)) or forward(vlm, packed)
sides = [prepare_update(job, is_ours, lora_rank=0).run() for is_ours in (True, False)]
Path(output_path).write_text(json.dumps([*sides, image_counts]))
