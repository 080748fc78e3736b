"""Time each layer subclass against the stock layer, at the sizes of the models that use it."""

import copy
import timeit
from functools import partial

import peft
import torch
from torch import nn

from foresight_train.models.families.qwen3_vl import _PatchProjection
from foresight_train.models.linear import fuse_linear_layers


@torch.no_grad()
def print_speedup(name: str, stock: nn.Module, ours: nn.Module, inputs: torch.Tensor) -> None:
    seconds = [min(timeit.repeat(partial(m, inputs), number=20, repeat=15)) for m in (stock, ours)]
    print(f"{name}: {seconds[0] / seconds[1]:.2f}")


def main() -> None:
    # SmolVLM2-256M's MLP, repeated so that its weights do not fit in the CPU's cache.
    layers = (nn.Linear(*size, bias=False) for size in [(576, 1536), (1536, 576)] * 15)
    stock = nn.Sequential(*layers).bfloat16().float().requires_grad_(False)
    fuse_linear_layers(fused := copy.deepcopy(stock))
    lora_config = peft.LoraConfig(r=16, target_modules=r"\d+")
    stock_lora = peft.get_peft_model(copy.deepcopy(stock), lora_config).eval()
    fuse_linear_layers(fused_lora := copy.deepcopy(stock_lora))
    for row_count in 1, 8:
        inputs = torch.randn(row_count, 576)
        print_speedup(f"Linear, {row_count} row(s)", stock, fused, inputs)
        print_speedup(f"LoRA, {row_count} row(s)", stock_lora, fused_lora, inputs)
    # Qwen3-VL-2B's patch embedding, for one 384 x 224 image.
    shape = 3, 1024, (2, 16, 16), (2, 16, 16)
    patches = torch.randn(336, 3, 2, 16, 16)
    print_speedup("Patch projection", nn.Conv3d(*shape), _PatchProjection(*shape), patches)


if __name__ == "__main__":
    main()
