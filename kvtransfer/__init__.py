"""Hands paged KV caches from one process to another."""

from kvtransfer.agent import KvAgent
from kvtransfer.errors import (
    BadHandle,
    IncompatibleKv,
    KvTransferError,
    StaleHandle,
    TransferFailed,
    TransportUnavailable,
)
from kvtransfer.format import (
    Fit,
    KvClaim,
    KvDtype,
    KvFormat,
    KvLayout,
    Negotiation,
    claim_of,
    negotiate,
)
from kvtransfer.handle import Handle, LeaseEnd, Transfer
from kvtransfer.transports import TRANSPORTS

__all__ = [
    "TRANSPORTS",
    "BadHandle",
    "Fit",
    "Handle",
    "IncompatibleKv",
    "KvAgent",
    "KvClaim",
    "KvDtype",
    "KvFormat",
    "KvLayout",
    "KvTransferError",
    "LeaseEnd",
    "Negotiation",
    "StaleHandle",
    "Transfer",
    "TransferFailed",
    "TransportUnavailable",
    "claim_of",
    "negotiate",
]
