"""Checks of a caller's arguments."""

import sys
from collections.abc import Iterable
from typing import Any

import torch

from purify_ext import checks
from purify_ext.dispatch import backend_for
from purify_lm.errors import InputError, check_unicode

AT_LEAST_ONE = checks.Range(1, sys.maxsize, "a whole number of 1 or more", whole=True)


def check_number(name: str, value: object, allowed: checks.Range) -> float:
    try:
        return checks.check_number(name, value, allowed)
    except ValueError as error:
        raise InputError(str(error)) from None


def check_backend(device: torch.device) -> None:
    """That PURIFY_BACKEND, if it is set, can serve this device."""
    try:
        backend_for(torch.empty(0, device=device))
    except ValueError as error:
        raise InputError(str(error)) from None


def check_items(name: str, items: object, expected: str) -> Iterable[Any]:
    """Refuses what can be iterated over but does not give its contents: a mapping, a table, or bytes."""
    kind = type(items).__name__
    if isinstance(items, dict) and "role" in items:
        raise TypeError(f"{name} must be {expected}, not one message: put it in a list")
    if hasattr(items, "keys") and not hasattr(items, "tolist"):
        raise TypeError(f"{name} must be {expected}, not {kind}: pick out one entry, such as ['input_ids']")
    if isinstance(items, (bytes, bytearray, memoryview)):
        raise TypeError(f"{name} must be {expected}, not {kind}: decode it first")
    if not isinstance(items, Iterable):
        raise TypeError(f"{name} must be {expected}, not {kind}")
    return items


def check_strings(name: str, texts: str | Iterable[str]) -> Iterable[str]:
    """One string is a list of one."""
    items = [texts] if isinstance(texts, str) else check_items(name, texts, "text or a list of texts")
    return (
        check_unicode(f"item {number} of {name}", each) if isinstance(each, str) else each
        for number, each in enumerate(items, 1)
    )
