"""Memra's host, disk and remote tiers under vLLM's prefix cache.

vllm serve MODEL --kv-transfer-config '{"kv_connector": "MemraConnector",
  "kv_connector_module_path": "memra_llm.vllm", "kv_role": "kv_both",
  "kv_connector_extra_config": {"host": "64GiB", "disk": "/nvme/kv", "disk_size": "1TiB"}}'
"""

import vllm

from ..errors import UnavailableError

# vLLM's connector interface changes with every minor release, and a mismatch can give wrong tokens.
if not vllm.__version__.startswith("0.35."):
    raise UnavailableError(f"MemraConnector works with vLLM 0.35, and this is {vllm.__version__}")

from ._connector import MemraConnector  # noqa: E402

__all__ = ["MemraConnector"]
