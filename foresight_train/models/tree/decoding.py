"""The sampler's forward passes. On a GPU, decoding steps can be replayed as CUDA graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from foresight_train.models.tree.attention import TreeKvCache, TreeLayout
from foresight_train.models.tree.packing import PackedBatch
from foresight_train.models.vlm import Vlm

_MAX_GRAPH_QUERIES = 128
_CACHE_LENGTH_MULTIPLE = 512


class Decoder:
    """Runs successive packed batches eagerly, on one KV cache."""

    def __init__(self) -> None:
        self._cache = TreeKvCache()

    def __call__(self, vlm: Vlm, packed: PackedBatch) -> Tensor:
        """Return [tokens, hidden] final hidden states, which the next call may overwrite."""
        return vlm(packed, self._cache)


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


def _round_up_to_power_of_4(count: int) -> int:
    """Fewer shapes need fewer graphs. Padding is cheap, as decoding is bound by reading weights."""
    return 4 ** (((count - 1).bit_length() + 1) // 2)


def build_static_inputs(packed: PackedBatch) -> list[np.ndarray]:
    """Pad `packed` to one of a few static shapes, as the inputs of `run_static_forward`.

    Padding tokens repeat the last token, so they write the same keys to the same cache position.
    """
    tree_count, width, length = packed.attention_mask.shape
    padded_width, token_count = _round_up_to_power_of_4(width), len(packed.input_ids)
    padded_count = min(tree_count * padded_width, max(64, _round_up_to_power_of_4(token_count)))
    query_indices = packed.batch_indices * padded_width + packed.query_indices % width
    indices = packed.batch_indices, packed.cache_positions, query_indices
    token_table = np.vstack([packed.input_ids, *indices, packed.position_ids])
    mask = np.zeros((tree_count, padded_width, length + -length % _CACHE_LENGTH_MULTIPLE), bool)
    mask[:, :width, :length], mask[:, :, 0] = packed.attention_mask, True
    return [
        np.pad(token_table, ((0, 0), (0, padded_count - token_count)), "edge"),
        np.pad(packed.block_token_indices, ((0, 0), (0, padded_width - width))),
        mask,
    ]


def run_static_forward(vlm: Vlm, inputs: list[Tensor], cache: TreeKvCache) -> Tensor:
    """Run the forward pass that a CUDA graph captures. Return [padded tokens, hidden]."""
    token_table, blocks, mask = inputs
    input_ids, batch_indices, cache_positions, query_indices = token_table[:4]
    shape = mask.shape[0], mask.shape[2]
    layout = TreeLayout(batch_indices, cache_positions, blocks, query_indices, None, shape, cache)
    # Autocast's cached copies of the weights would be stale after the next optimizer step.
    with vlm.autocast(cache_enabled=False):
        embeddings = vlm.family.decoder.embed_tokens(input_ids)
        return vlm.run_decoder(embeddings, token_table[4:], mask, layout)


class CudaGraphDecoder(Decoder):
    """Replays one CUDA graph for each input shape, and runs prefills eagerly.

    A graph records the addresses of the weights and the KV cache, and is discarded if they change.
    """

    def __init__(self, parameter_addresses: list[int]) -> None:
        super().__init__()
        self.parameter_addresses = parameter_addresses
        self._graphs: dict[tuple[object, ...], _CapturedGraph] = {}
        self._reallocation_count = 0
        self._stream = torch.cuda.Stream()

    def __call__(self, vlm: Vlm, packed: PackedBatch) -> Tensor:
        query_count = packed.attention_mask.shape[1]
        if packed.images or packed.key_indices is not None or query_count > _MAX_GRAPH_QUERIES:
            return super().__call__(vlm, packed)
        vlm.check_length(packed)
        inputs = [torch.from_numpy(array) for array in build_static_inputs(packed)]
        shapes = tuple(tensor.shape for tensor in inputs)
        self._discard_stale_graphs()
        if not (captured := self._graphs.get(shapes)):
            captured = self._graphs[shapes] = self._capture_graph(vlm, [x.cuda() for x in inputs])
        for static_input, tensor in zip(captured.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        captured.graph.replay()
        return captured.output

    def _discard_stale_graphs(self) -> None:
        if self._reallocation_count != self._cache.reallocation_count:
            self._reallocation_count = self._cache.reallocation_count
            self._graphs.clear()

    def _capture_graph(self, vlm: Vlm, inputs: list[Tensor]) -> _CapturedGraph:
        run_forward = partial(run_static_forward, vlm, inputs, self._cache)
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run_forward()  # Kernel selection and cache growth must happen before the capture.
            self._discard_stale_graphs()
            pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
            graph.capture_begin(pool, capture_error_mode="thread_local")
            output = run_forward()
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return _CapturedGraph(graph, inputs, output)


_IDLE_DECODERS: WeakKeyDictionary[Vlm, CudaGraphDecoder] = WeakKeyDictionary()


@contextmanager
def acquire_decoder(vlm: Vlm, cuda_graphs: bool) -> Iterator[Decoder]:
    """Yield a decoder for one batch of trees. The next batch reuses its graphs and their memory."""
    if not cuda_graphs or vlm.device.type != "cuda":
        yield Decoder()
        return
    addresses = [parameter.data_ptr() for parameter in vlm.family.decoder.parameters()]
    decoder = _IDLE_DECODERS.pop(vlm, None)
    if decoder is None or decoder.parameter_addresses != addresses:
        decoder = CudaGraphDecoder(addresses)
    yield decoder
    _IDLE_DECODERS[vlm] = decoder
