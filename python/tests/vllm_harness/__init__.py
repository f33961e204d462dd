"""Runs vLLM's official CUDA wheel for the connector's tests, on the CPU unless told otherwise.

The scheduler, block manager, executors and model runner are vLLM's own. `kernels` stands in for the
compiled CPU kernels that the wheel lacks.
"""

import os

ON_GPU = os.environ.get("VLLM_TARGET_DEVICE") == "cuda"

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
