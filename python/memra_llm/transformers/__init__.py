"""A prefix cache for transformers' `generate` that survives the process.

Use it in place of the model:

    from memra_llm.transformers import PrefixCache

    cache = PrefixCache(model, disk="kv", disk_size="100GiB")
    output = cache.generate(**inputs, max_new_tokens=64)
"""

from ._prefix_cache import PrefixCache
from ._support import TESTED_MODELS

__all__ = ["TESTED_MODELS", "PrefixCache"]
