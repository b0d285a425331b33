"""Keys and tokens, which are pasted by hand and end up in a header."""

from __future__ import annotations

import os

from openvlharness.base.errors import ConfigError

KEY_VARIABLE = "MODEL_API_KEY"
SERVE_JSON_VARIABLE = "SERVE_JSON"  # names the list of model servers that may get the key
SERVER_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY")  # vLLM's and llama.cpp's
TOKEN_VARIABLE = "OVL_SERVER_TOKEN"


def checked_key(key: str, source: str) -> str:
    """`key` without the blanks around it. `source` names the variable or setting that held it."""
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"the key in {source} holds characters that no key has; copy it again")
    return key


def server_token(configured: str | None, setting: str) -> str:
    """The token for a router or worker: the one in `setting`, or else the environment's."""
    if configured is None:
        return checked_key(os.environ.get(TOKEN_VARIABLE, ""), TOKEN_VARIABLE)
    return checked_key(configured, setting)
