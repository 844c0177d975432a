"""The one reader of a server's list of models."""

from typing import Any

import msgspec

MODELS_PATH = "/v1/models"
MAX_MODELS_BYTES = 2 * 1024 * 1024  # About 4,000 of vLLM's cards.
MAX_VALUES = 128 * 1024  # Each takes 64 bytes or more, for as long as the cards are kept.

Card = dict[str, Any]  # As the server wrote it. Its `id` is text.


class _ModelList(msgspec.Struct):
    data: list[Any]


def read_cards(reply: bytes) -> list[Card]:
    """The cards that name a model, in the server's order. Raises only `ValueError`."""
    if len(reply) > MAX_MODELS_BYTES:
        raise ValueError(f"the list of models is over {MAX_MODELS_BYTES} bytes")
    if sum(map(reply.count, b",[{")) > MAX_VALUES:
        raise ValueError(f"the list of models has over {MAX_VALUES} values")
    try:
        cards = msgspec.json.decode(reply, type=_ModelList).data
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the reply is not a list of models ({error})") from None
    return [card for card in cards if type(card) is dict and type(card.get("id")) is str]


def context_tokens(card: Card) -> int | None:
    """The longest sequence that the model takes, if its card tells."""
    tokens = card.get("max_model_len")
    return tokens if type(tokens) is int and 0 < tokens <= 1 << 24 else None
