"""The plugin's part of vLLM's log."""

import logging
import threading

# vLLM sets up logging only under its own name.
logger = logging.getLogger("vllm.tokend")
_lock = threading.Lock()
_logged: set[str] = set()


def log_once(message: str) -> None:
    """For a reason that lasts. It must hold nothing from a request, which also bounds their number."""
    with _lock:
        if message in _logged:
            return
        _logged.add(message)
    logger.info(message)


def vllm_renders(chats: str) -> None:
    log_once(f"vLLM, not tokend, renders chats {chats}")


def vllm_tokenizes(texts: str) -> None:
    log_once(f"vLLM, not tokend, tokenizes texts {texts}")
