"""Makes the context of a listener or a dialler, with the secret that it is to use."""

import os
import secrets

from .._errors import ConfigError
from .._native import Context

# Nannies' workers inherit it. The name has no `DASK_`, as Dask puts its configuration into logs and command lines.
LOCAL_SECRET = "_LANEWIRE_LOCAL_SECRET"
ADVICE = (
    "set LANEWIRE_SECRET to the same long, random text for the scheduler, every worker and every client, "
    "such as the output of `head -c 24 /dev/urandom | base64`"
)


def has_secret(context: Context) -> bool:
    return bool(context.settings["LANEWIRE_SECRET"])


def make_context(*, is_loopback: bool, encrypts: bool, what: str) -> Context:
    """Without a secret of the user's, a cluster stays on loopback, and among one process and its children."""
    encrypt = 1 if encrypts else None
    if has_secret(context := Context(encrypt=encrypt)):
        return context
    if not is_loopback:
        raise ConfigError(f"{what} needs a secret, as it is not on loopback: {ADVICE}")
    secret = os.environ.setdefault(LOCAL_SECRET, secrets.token_urlsafe(32))
    return Context(encrypt=encrypt, secret=secret, devices="lo")
