"""Dask's comm backend for `lanewire://` addresses. Dask finds it by the wheel's entry point.

Each module uses only those after it: `comm` has Dask's objects, `hub` a worker and its connections, `channel` the
messages of one comm, and `frames` their bytes. `settings` chooses the secret.
"""

from distributed.comm.tcp import BaseTCPBackend

from .comm import LanewireConnector, LanewireListener


class LanewireBackend(BaseTCPBackend):
    """Addresses are hosts and ports, as they are for TCP."""

    _connector_class = LanewireConnector
    _listener_class = LanewireListener
