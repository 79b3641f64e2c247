"""The vLLM plugin. vLLM calls `register` in each of its processes, perhaps more than once."""

from __future__ import annotations

import functools
import logging
import os

SUPPORTED_VERSION = "0.32"

# Below vLLM's logger, so that it has vLLM's handler, format and level.
logger = logging.getLogger("vllm.tecore")


def register() -> None:
    """The entry point. It does nothing unless TECORE_VLLM=1."""
    switch = os.environ.get("TECORE_VLLM", "").strip().lower()
    if switch in ("1", "true", "yes", "on"):
        _install_once()
    elif switch not in ("", "0", "false", "no", "off"):
        raise ValueError(f"TECORE_VLLM is {switch!r}; wanted 1 or 0")


@functools.cache
def _install_once() -> None:
    import vllm

    if not vllm.__version__.startswith(f"{SUPPORTED_VERSION}."):
        logger.warning(
            "tecore supports vLLM %s, not %s, so vLLM keeps its own kernels",
            SUPPORTED_VERSION,
            vllm.__version__,
        )
        return
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        logger.warning("tecore needs vLLM's CPU back end, so vLLM keeps its own kernels")
        return
    from tecore.integrations.vllm import hooks

    hooks.install()
