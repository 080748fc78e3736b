"""The rows grpo-step, grpo-run, sft and reward."""

from collections.abc import Iterator
from itertools import combinations, islice
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers

from foresight_train.geometry.paths import Points
from foresight_train.grpo.config import GrpoConfig, RewardWeights
from foresight_train.grpo.trainer import LocalGrpoRunner
from foresight_train.loop.episode import Episode
from foresight_train.loop.messages import Message
from foresight_train.loop.parsing import format_critique, format_plan, parse_plan
from foresight_train.models import checkpoint
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.oracle.critique_examples import (
    CritiqueExample,
    OracleConfig,
    generate_scripted_critique_examples,
)
from foresight_train.oracle.noise import NoisyPlanSampler
from foresight_train.reward.comparisons import SceneComparisons
from foresight_train.reward.expert import compute_expert_reward
from foresight_train.reward.model import RewardModel
from foresight_train.reward.trainer import RewardTrainingConfig, train_reward_model
from foresight_train.scenes.scene import Scene
from foresight_train.sft.trainer import SftConfig, train_sft
from foresight_train.training.config import iter_seeded_batches
from foresight_train.training.loop import run_training_loop
from foresight_train.training.metrics import MetricsLogger
from speed import stock
from speed.job import LORA_RANK, NUM_EPOCHS, Job, Side

STEP_COMPLETION_LENGTH = 80
_KL_COEF, _LEARNING_RATE, _NUM_CANDIDATES = 0.01, 1e-5, 4
_MAX_BATCH_SIZE = 4


def _load_model(job: Job) -> checkpoint.LoadedModel:
    config = FinetuningConfig(lora_rank=LORA_RANK)
    return checkpoint.load(job.model, job.format, config, job.precision)


def _create_logger(job: Job) -> MetricsLogger:
    return MetricsLogger(job.scratch_directory / "metrics.jsonl", job.row)


def _build_training_options(job: Job, epochs: int) -> dict[str, Any]:
    batch_size = min(job.scene_count, _MAX_BATCH_SIZE)
    steps = epochs * job.scene_count // batch_size
    return {"steps": steps, "batch_size": batch_size, "learning_rate": _LEARNING_RATE}


def _build_trl_options(job: Job, epochs: int, rows_per_scene: int) -> dict[str, Any]:
    """Match our number of optimizer steps. On a CPU, a larger micro-batch is no faster."""
    batch_size = min(job.scene_count, _MAX_BATCH_SIZE)
    micro_batch_scenes = batch_size if job.on_gpu else 1
    return {
        "num_train_epochs": epochs,
        "per_device_train_batch_size": rows_per_scene * micro_batch_scenes,
        "gradient_accumulation_steps": batch_size // micro_batch_scenes,
        "learning_rate": _LEARNING_RATE,
        "bf16": job.bf16,
        "use_cpu": not job.on_gpu,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _get_grpo_epochs(job: Job) -> int:
    return 1 if job.row == "grpo-step" else NUM_EPOCHS


def prepare_grpo_ours(job: Job) -> Side:
    """Train on plans only. In grpo-step, completions are unconstrained and of fixed length."""
    vlm, sampling, scenes = _load_model(job).vlm, job.build_sampling(), job.select_scenes()
    if job.row == "grpo-step":
        sampling = job.build_sampling(constrained=False, max_tokens=STEP_COMPLETION_LENGTH)
        vlm.chat_encoder.eos_token_id = -1  # No completion may end early.
    config = GrpoConfig(
        plans=job.group_size,
        critiques=0,
        kl=_KL_COEF,
        sampling=sampling,
        reward=RewardWeights(learned=0),
        **_build_training_options(job, _get_grpo_epochs(job)),
    )
    runner = LocalGrpoRunner(vlm, None, config, log := _create_logger(job))

    def run_training() -> None:
        batches = iter_seeded_batches(scenes, config, 0)
        run_training_loop(batches, runner.accumulate_gradients, [runner.engine], log)

    return Side(run_training, config.model_dump(exclude_defaults=True))


def prepare_grpo_peer(job: Job) -> Side:
    """TRL has no constrained decoding without vLLM, so grpo-run fixes the length at a plan's."""
    import trl

    (model, processor), scenes = stock.load_model(job), job.select_scenes()
    plan_text = format_plan(scenes[0].trajectory, 2)
    plan_ids = processor.tokenizer.encode(plan_text, add_special_tokens=False)
    length = STEP_COMPLETION_LENGTH if job.row == "grpo-step" else len(plan_ids) + 1
    rows = [
        _build_prompt_row(Episode.from_scene(s, job.format)) | {"expert": s.trajectory.tolist()}
        for s in scenes
    ]

    def compute_rewards(completions: list[Any], expert: list[Any], **_: Any) -> list[float]:
        plans = (parse_plan(completion[0]["content"]) for completion in completions)
        return list(map(compute_expert_reward, plans, np.array(expert), strict=True))

    options = _build_trl_options(job, _get_grpo_epochs(job), job.group_size) | {
        "num_generations": job.group_size,
        "max_completion_length": length,
        "generation_kwargs": {"min_new_tokens": length},
        "beta": _KL_COEF,
    }
    trainer = trl.GRPOTrainer(
        model=model,
        reward_funcs=compute_rewards,
        args=trl.GRPOConfig(str(job.scratch_directory), **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=processor,
        peft_config=stock.build_lora_config(model),
    )
    return Side(trainer.train, {"trl": trl.__version__} | options)


def _build_prompt_row(episode: Episode) -> dict[str, Any]:
    messages = episode.build_chat_messages()
    return {"prompt": stock.format_chat(messages), "images": stock.render_images(messages)}


def _generate_rejections(job: Job) -> dict[Scene, CritiqueExample]:
    scenes = job.select_scenes()
    examples = list(generate_scripted_critique_examples(scenes, OracleConfig(per_scene=2)))
    return dict(zip(scenes, examples[::2], strict=True))


def prepare_sft_ours(job: Job) -> Side:
    """Train on one plan, one rejection and one refinement for each scene."""
    vlm, rejections = _load_model(job).vlm, _generate_rejections(job)
    config = SftConfig(critiques_per_visit=1, **_build_training_options(job, NUM_EPOCHS))
    examples = {scene.id: [example] for scene, example in rejections.items()}
    return Side(
        lambda: train_sft(vlm, list(rejections), examples, config, _create_logger(job)),
        config.model_dump(exclude_defaults=True),
    )


def _iter_sft_rows(job: Job) -> Iterator[dict[str, Any]]:
    for scene, example in _generate_rejections(job).items():
        empty, expert = Episode.from_scene(scene, job.format), format_plan(scene.trajectory, 2)
        planned = empty.with_completion(format_plan(np.array(example.trajectory), 2))
        rejected = planned.with_completion(critique := format_critique(example.critique))
        for episode, text in (empty, expert), (planned, critique), (rejected, expert):
            completion = stock.format_chat([Message("assistant", text)])
            yield _build_prompt_row(episode) | {"completion": completion}


def prepare_sft_peer(job: Job) -> Side:
    """Train on the same three turns, each as a prompt-completion row."""
    import trl

    model, processor = stock.load_model(job)
    options = _build_trl_options(job, NUM_EPOCHS, 3) | {"max_length": None}
    trainer = trl.SFTTrainer(
        model=model,
        args=trl.SFTConfig(str(job.scratch_directory), **options),
        train_dataset=datasets.Dataset.from_list(list(_iter_sft_rows(job))),
        processing_class=processor,
        peft_config=stock.build_lora_config(model),
    )
    return Side(trainer.train, {"trl": trl.__version__} | options)


def _generate_ranked_plans(job: Job) -> dict[Scene, list[Points]]:
    """Return each scene's candidates in rank order, with the expert's plan first."""
    sampler, count = NoisyPlanSampler(job.all_scenes, 0), _NUM_CANDIDATES - 1
    return {
        scene: [scene.trajectory, *(p for _, p in islice(sampler.iter_noisy_plans(scene), count))]
        for scene in job.select_scenes()
    }


def prepare_reward_ours(job: Job) -> Side:
    """Train for one epoch on all pairs, and also fit the uncertainty, which the peer does not."""
    model = RewardModel(_load_model(job))
    config = RewardTrainingConfig(**_build_training_options(job, 1))
    better, worse = np.array(list(combinations(range(_NUM_CANDIDATES), 2))).T
    votes = better, worse, np.zeros(len(better), bool), ("script",) * len(better)
    ranked_plans = _generate_ranked_plans(job).items()
    comparisons = [SceneComparisons(scene, plans, *votes) for scene, plans in ranked_plans]
    return Side(
        lambda: train_reward_model(model, comparisons, config, _create_logger(job)),
        config.model_dump(exclude_defaults=True),
    )


def prepare_reward_peer(job: Job) -> Side:
    """Train a Bradley-Terry head for one epoch, with a forward pass over both chats of a pair."""
    (model, processor), ranked_plans = stock.load_model(job), _generate_ranked_plans(job)
    transformers.set_seed(0)
    peft.get_peft_model(model, stock.build_lora_config(model))
    head = torch.nn.Linear(model.lm_head.in_features, 1, bias=False, device=model.device)
    parameters = [p for p in (*model.parameters(), head.weight) if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, fused=True)

    def run_epoch() -> None:
        for scene_number, (scene, plans) in enumerate(ranked_plans.items(), 1):
            episode = Episode.from_scene(scene, job.format)
            planned = (episode.with_completion(format_plan(plan, 2)) for plan in plans)
            pairs = combinations(map(Episode.build_chat_messages, planned), 2)
            for chats in [sum(pairs, ())] if job.on_gpu else pairs:
                inputs = stock.encode_chats(processor, chats).to(model.device)
                with torch.autocast(model.device.type, torch.bfloat16, job.bf16):
                    states = model.model(**inputs, use_cache=False).last_hidden_state[:, -1]
                better, worse = head(states.float()).view(-1, 2).T
                torch.nn.functional.softplus(worse - better).sum().backward()
            if scene_number % min(job.scene_count, _MAX_BATCH_SIZE) == 0:
                optimizer.step()
                optimizer.zero_grad()

    return Side(run_epoch, {"pairs_a_pass": 6 if job.on_gpu else 1, "logits": False})
