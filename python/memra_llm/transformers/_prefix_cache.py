"""Restores, prefills and stores around a model's own `generate`."""

import warnings
import weakref
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from .. import Cache, Lease
from ..errors import InvalidError, TryLaterError
from ..identity import fingerprint_tensors
from ._planes import LAYOUT_VERSION, Planes
from ._support import check_model, check_prompt, resolve_options


class PrefixCache:
    """Keeps a model's state for the prompts and replies that pass through `generate`.

    `host` and `tiers`, such as `disk`, `disk_size` and `remote`, are as for `memra_llm.Cache`. A
    remote tier is asked for `remote_timeout` seconds. Making one reads every weight, to tell this
    checkpoint from others. It is closed at exit, if not before.
    """

    #: The cache underneath, for its `stats` and `purge`.
    cache: Cache
    #: How many tokens of the last prompt were restored instead of computed.
    reused_tokens: int

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        host: int | str = "4GiB",
        page_tokens: int = 16,
        remote_timeout: float = 1.0,
        **tiers: Any,
    ) -> None:
        check_model(model)
        self._model = model
        self._planes = Planes(model, page_tokens)
        self._weights = _versions(model)
        self._remote_timeout = remote_timeout if tiers.get("remote") else None
        config = model.config.to_dict()
        config.pop("_name_or_path", None)
        fingerprint = fingerprint_tensors(model.state_dict(), config)

        self.reused_tokens = 0
        self.cache = Cache(self._planes.layout, host=host, **tiers)
        self._close = weakref.finalize(self, _close_or_warn, self.cache)
        self._scope = self.cache.load_model(
            model.config.model_type, fingerprint, layout_version=LAYOUT_VERSION
        )

    @torch.no_grad()
    def generate(
        self,
        input_ids: torch.Tensor,
        *,
        attention_mask: torch.Tensor | None = None,
        tenant: str = "",
        dropped_suffix: int = 0,
        **options: Any,
    ) -> Any:
        """The model's `generate` for one prompt, computing only what the cache lacks.

        State is shared only within a `tenant`. With sliding or recurrent layers, say in
        `dropped_suffix` how many of the prompt's last tokens the next turn will not repeat, as when
        a chat template drops the opening of a reasoning block.
        """
        model = self._model
        check_model(model)
        check_prompt(input_ids, attention_mask)
        config = resolve_options(model, options)
        # These mark no image, or they would have been refused.
        options.pop("token_type_ids", None)
        if _versions(model) != self._weights:
            raise InvalidError("the model's weights have changed or moved: make a new PrefixCache")
        prompt = input_ids[0].tolist()
        copies = max(config.num_beams or 1, config.num_return_sequences or 1)

        scope = self._scope.tenant(tenant)
        with self.cache.lookup(scope, prompt, remote_timeout=self._remote_timeout) as lease:
            past = self._restore(lease)
            self.reused_tokens = computed = lease.tokens
            # `generate` needs a token to compute.
            stops = lease.plan_checkpoints(dropped_suffix=max(dropped_suffix, 1))
            if copies > 1 and max([computed, *stops]) < len(prompt) - 1:
                stops.append(len(prompt) - 1)
            for stop in stops:
                fresh = input_ids[:, computed:stop].to(model.device)
                for chunk in fresh.split(config.prefill_chunk_size or stop, dim=1):
                    model(chunk, cache=past, use_cache=True, logits_to_keep=1)
                self._store(lease, prompt[:stop], past)
                computed = stop

            if copies > 1:
                past.reorder_cache(input_ids.new_zeros(copies))
            mask = torch.ones_like(input_ids)
            output = model.generate(input_ids, attention_mask=mask, cache=past, **options)
            if copies == 1:
                sequence = getattr(output, "sequences", output)[0].tolist()
                if (consumed := int(past.get_seq_length())) <= len(sequence):
                    self._store(lease, sequence[:consumed], past)
        return output

    def close(self) -> None:
        """Writes what the disk and remote tiers lack, and gives up the memory and the folder."""
        self._close()

    def __enter__(self) -> "PrefixCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _restore(self, lease: Lease) -> DynamicCache:
        """Restores the longest hit that passes its check, and cuts the lease to that."""
        while True:
            tokens = lease.wait()
            past, state = self._planes.allocate(tokens)
            if lease.restore(state).wait().tokens == tokens:
                return past
            lease.truncate(tokens - 1)

    def _store(self, lease: Lease, tokens: list[int], past: DynamicCache) -> None:
        lease.store(tokens, self._planes.state(past, len(tokens))).wait()


def _versions(model: PreTrainedModel) -> list[tuple[int, int]]:
    """Changes when a weight is replaced, moved or written in place, except through its `data`."""
    return [
        (weight.data_ptr(), 0 if weight.is_inference() else weight._version)
        for weight in model.parameters()
    ]


def _close_or_warn(cache: Cache) -> None:
    try:
        cache.close()
    except TryLaterError as error:
        warnings.warn(str(error), stacklevel=1)
