"""The rows of benches/suite/src/sampler/rows.rs, and a check of the tokens drawn from them."""

import math

import grid
import torch


def generate(kind: str, rows: int, vocabulary: int) -> torch.Tensor:
    row = torch.arange(rows, device="cuda").unsqueeze(1)
    token = torch.arange(vocabulary, device="cuda")
    noise = normal(row * 2**32 + token)
    if kind == "flat":
        return (2 * noise).float()
    rank = (token * 48_271 + row * 7919 + 12_345) % vocabulary
    exponent = 1.2 + 0.2 * ((row + 2) % 5).double()
    return (20 - exponent * rank.double().log1p() + 0.3 * noise).float()


def normal(counter: torch.Tensor) -> torch.Tensor:
    """SplitMix64, then Box and Muller's transform. PyTorch's 64-bit integers are signed."""
    bits = counter + 1
    for factor, shift in (
        (0x9E3779B97F4A7C15, 30),
        (0xBF58476D1CE4E5B9, 27),
        (0x94D049BB133111EB, 31),
    ):
        bits = bits * (factor - 2**64)
        bits = bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))
    high, low = (((bits >> shift) % 2**32).double().add(0.5) / 2**32 for shift in (32, 0))
    return (-2 * high.log()).sqrt() * (math.tau * low).cos()


def are_kept(logits: torch.Tensor, tokens: torch.Tensor, mode: str) -> bool:
    """Whether the mode's filters keep each row's token, with some slack for f32 sums."""
    tokens = tokens.long().reshape(len(logits), 1)
    if tokens.min() < 0 or tokens.max() >= logits.shape[1]:
        return False
    if mode == "temperature":
        return True
    drawn = logits.gather(1, tokens)
    candidates = logits.topk(grid.TOP_K).values if mode == "top-k-top-p" else logits
    shares = (candidates.double() / grid.TEMPERATURE).softmax(1)
    return bool(shares.where(candidates > drawn, 0).sum(1).max() < grid.TOP_P + 1e-3)
