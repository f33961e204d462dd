"""From vLLM's block hashes to the keys of pages."""

from __future__ import annotations

from dataclasses import dataclass

from vllm.v1.request import Request

from .._native import DigestPrompt, Layout


@dataclass(frozen=True)
class Keys:
    layout: Layout
    hash_tokens: int

    def digests(self, request: Request) -> list[bytes]:
        """Each hash covers all that comes before it, so a page goes by its last block's."""
        step = self.layout.page_tokens // self.hash_tokens
        return request.block_hashes[step - 1 :: step]

    def last_boundary(self, request: Request, tokens: int) -> int:
        """The end of the last whole page within `tokens` that vLLM has hashed."""
        tokens = min(tokens, len(request.block_hashes) * self.hash_tokens)
        return tokens - tokens % self.layout.page_tokens

    def prompt(self, request: Request, tokens: int) -> DigestPrompt:
        """The request's first `tokens` tokens, short of any page that has no hash yet."""
        limit = self.last_boundary(request, tokens) + self.layout.page_tokens - 1
        return self.layout.digest_prompt(self.digests(request), min(tokens, limit))
