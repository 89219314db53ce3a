"""The proxy of `keepwarm serve` and `keepwarm run`, which serves programs in any language."""

from keepwarm.proxy.server import Proxy

__all__ = ["Proxy"]
