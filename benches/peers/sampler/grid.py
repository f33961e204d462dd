"""The cells that both sides are timed on. They match benches/suite/src/sampler."""

from typing import Final

TEMPERATURE: Final = 0.8
TOP_P: Final = 0.9
TOP_K: Final = 50

MODES: Final = ("top-p", "top-k-top-p", "temperature")
KINDS: Final = ("zipf", "flat")
VOCABULARIES: Final = (32_000, 128_256, 262_144)
BATCHES: Final = (1, 8, 64, 256)
