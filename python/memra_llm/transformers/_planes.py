"""Maps the tensors of a `DynamicCache` to Memra's planes."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from .. import Layout, Plane, State
from ..errors import InvalidError

#: Raise this when the planes' bytes change their meaning.
LAYOUT_VERSION = 1


class Planes:
    """A model's layout, as shown by the cache that one short forward pass leaves."""

    def __init__(self, model: PreTrainedModel, page_tokens: int) -> None:
        self._config = model.config
        self._example = self.empty()
        tokens = torch.zeros((1, 2), dtype=torch.long, device=model.device)
        with torch.no_grad():
            model(tokens, cache=self._example, use_cache=True)
        self.layout = Layout(page_tokens, [_plane(*each) for each in _tensors(self._example)])

    def empty(self) -> DynamicCache:
        """A cache that holds no tokens."""
        return DynamicCache(config=self._config)

    def allocate(self, tokens: int) -> tuple[DynamicCache, State]:
        """A cache that will hold `tokens` once the state that comes with it has been restored."""
        past = self.empty()
        if tokens == 0:
            return past, State(self.layout)
        # A restore writes whole pages.
        paged_rows = tokens + -tokens % self.layout.page_tokens
        for layer, example in zip(past.layers, self._example.layers, strict=True):
            if isinstance(layer, LinearAttentionLayer):
                for index, conv in example.conv_states.items():
                    layer.lazy_initialization(conv, example.recurrent_states[index], index)
                    layer.has_previous_state[index] = True
                layer.cumulative_length_linear.fill_(tokens)
                continue
            layer.lazy_initialization(example.keys, example.values)
            rows = paged_rows
            if layer.is_sliding:
                layer.cumulative_length, rows = tokens, min(tokens, _window(layer))
            layer.keys, layer.values = (
                like.new_empty((1, like.shape[1], rows, like.shape[3]))
                for like in (example.keys, example.values)
            )
        state = self.state(past, tokens)
        for layer in past.layers:
            if isinstance(layer, DynamicLayer):
                layer.keys, layer.values = layer.keys[:, :, :tokens], layer.values[:, :, :tokens]
        return past, state

    def state(self, past: DynamicCache, tokens: int) -> State:
        """Binds the tensors of a cache that holds `tokens`, with no copy."""
        state = State(self.layout)
        for name, layer, tensor in _tensors(past):
            if isinstance(layer, LinearAttentionLayer):
                state.bind(name, tensor)
            else:
                rows = tensor[0].transpose(0, 1)
                state.bind(name, rows, first_row=tokens - len(rows) if layer.is_sliding else 0)
        return state


def _tensors(past: DynamicCache) -> Iterator[tuple[str, Any, torch.Tensor]]:
    """Each plane's name, layer and tensor."""
    for number, layer in enumerate(past.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            yield f"k.{number}", layer, layer.keys
            yield f"v.{number}", layer, layer.values
        elif type(layer) is LinearAttentionLayer:
            for index, conv in layer.conv_states.items():
                yield f"conv.{number}.{index}", layer, conv
                yield f"ssm.{number}.{index}", layer, layer.recurrent_states[index]
        else:
            raise InvalidError(f"layer {number} keeps a {type(layer).__name__}, which is unknown")


def _plane(name: str, layer: Any, tensor: torch.Tensor) -> Plane:
    if isinstance(layer, LinearAttentionLayer):
        return Plane.state(name, tensor.device, tensor.dtype)
    _, heads, _, width = tensor.shape
    window = _window(layer) if layer.is_sliding else None
    return Plane.rows(name, tensor.device, tensor.dtype, heads * width, window=window)


def _window(layer: DynamicSlidingWindowLayer) -> int:
    """How many rows a sliding layer keeps. The next token is the last of its window."""
    return layer.sliding_window - 1
