"""What ties a handle to one vLLM request's prompt."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from typing import Any


def prompt_digest(request: Any) -> bytes:
    """Covers all in a vLLM request that decides its KV, and the salt that says who may share it."""
    tokens: Sequence[int] = request.prompt_token_ids or ()
    adapter = request.lora_request and request.lora_request.lora_name
    media = [feature.identifier for feature in request.mm_features or ()]
    digest = hashlib.sha256(json.dumps([len(tokens), request.cache_salt, adapter, media]).encode())
    digest.update(array("q", tokens))
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.float().numpy(force=True).tobytes())
    return digest.digest()
