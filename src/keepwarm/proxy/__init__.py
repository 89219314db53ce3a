"""The engine behind a base URL, for programs in any language."""

from keepwarm.proxy.server import Proxy

__all__ = ["Proxy"]
