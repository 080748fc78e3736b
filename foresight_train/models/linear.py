"""Faster forward passes for `nn.Linear` and peft's LoRA layer, with the same weights and results.

`fuse_linear_layers` reassigns the class of each layer to a subclass. A wrapper would change the
weight keys, and a replacement module would be unknown to FSDP and peft, which hold references to
the original. docs/speed.md has the gains, and tests/models/test_fast_paths.py compares each
subclass with the stock layer.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

_MAX_DECODING_ROWS = 64
_MIN_PACKED_ELEMENTS = 1 << 16
_MAX_FP16_ERROR = 2**-25
"""The largest error of a bfloat16 value cast to float16. Only subnormal results have any."""
_PACKED_WEIGHTS = WeakTensorKeyDictionary()


def _get_fp16_packed_weight(weight: Tensor) -> Any:
    """Return a frozen `weight` in float16 for fbgemm's float32 product, or None if that is lossy.

    Decoding is bound by memory bandwidth, and most checkpoints hold bfloat16 values.
    """
    is_eligible = not weight.requires_grad and weight.numel() >= _MIN_PACKED_ELEMENTS
    if not is_eligible or torch.is_autocast_enabled("cpu"):
        return None
    version = weight.data_ptr(), weight.is_inference() or weight._version
    entry = _PACKED_WEIGHTS.get(weight)
    # A write through `.data` does not increment `_version`. `_FusedLinear` evicts the entry when
    # peft merges that way, and a copy of row 0 detects other such writes to the whole matrix.
    if entry is None or entry[0] != version or not torch.equal(*entry[1]):
        first_row = weight.data[0]  # The view also keeps the address from being reused.
        is_lossless = "fbgemm" in torch.backends.quantized.supported_engines and all(
            (x.half() - x).abs_().max() <= _MAX_FP16_ERROR for x in (first_row, weight)
        )
        packed = torch.ops.quantized.linear_prepack_fp16(weight, None) if is_lossless else None
        entry = _PACKED_WEIGHTS[weight] = version, (first_row, first_row.clone()), packed
    return entry[2]


def prepack_weights(*modules: nn.Module) -> None:
    """Pack the eligible weights of `modules` now, instead of in the first decoding step."""
    for layer in (layer for module in modules for layer in module.modules()):
        if isinstance(layer, _Linear) and _is_cpu_fp32_without_bias(layer.weight, layer.bias):
            _get_fp16_packed_weight(layer.weight)


def _is_cpu_fp32_without_bias(weight: Tensor, bias: Tensor | None) -> bool:
    return bias is None and weight.is_cpu and weight.dtype == torch.float32


def _apply_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_decoding = len(rows) <= _MAX_DECODING_ROWS and not torch.is_grad_enabled()
    if is_decoding and _is_cpu_fp32_without_bias(weight, bias):
        if (packed := _get_fp16_packed_weight(weight)) is not None:
            return torch.ops.quantized.linear_dynamic_fp16(rows, packed)
        # MKL streams the first operand, and would repack `weight` if it were the second.
        return (weight @ rows.T).T.contiguous()
    return functional.linear(rows, weight, bias)


class _Linear(nn.Linear):
    """Uses kernels for few input rows when it decodes on a CPU in float32."""

    def forward(self, input: Tensor) -> Tensor:
        output = _apply_linear(input.flatten(0, -2), self.weight, self.bias)
        return output.view(*input.shape[:-1], self.out_features)


class _FusedLinear(lora.Linear):
    """Accumulates the adapter's product in place, without peft's casts, scaling and addition."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        ((name, scale),) = self.scaling.items()
        lora_a, lora_b = self.lora_A[name].weight, self.lora_B[name].weight
        # ZeRO-3 gathers a layer's weights only inside that layer's forward call.
        if self._disable_adapters or self.merged_adapters or hasattr(lora_b, "ds_id"):
            return super().forward(x, *args, **kwargs)
        base_layer, rows = self.base_layer, x.flatten(0, -2)
        output = _apply_linear(rows, base_layer.weight, base_layer.bias)
        output.addmm_(functional.linear(rows, lora_a), lora_b.T.to(output.dtype), alpha=scale)
        return output.view(*x.shape[:-1], -1)

    def get_delta_weight(self, adapter: str) -> Tensor:
        """Evict the packed base weight. peft calls this in each merge and unmerge."""
        _PACKED_WEIGHTS.pop(self.base_layer.weight, None)
        return super().get_delta_weight(adapter)


def fuse_linear_layers(model: Any) -> None:
    """Switch the layers of `model` to the faster subclasses, in place. LoRA dropout is skipped."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _Linear
        elif type(layer) is lora.Linear and len(layer.scaling) == 1 and not layer.lora_variant:
            layer.__class__ = _FusedLinear
            # peft would cast each input to float32, and autocast would cast it back.
            layer.cast_input_dtype_enabled = False
