"""Caches a function's results without hiding its signature from type checkers."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def cached(function: Function) -> Function:
    return cast(Function, lru_cache(maxsize=256)(function))
