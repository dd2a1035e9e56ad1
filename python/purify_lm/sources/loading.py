"""Loads models and tokenizers by name or folder, with errors that name the cause in one line."""

from os import PathLike
from typing import Any, cast

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from purify_lm.errors import InputError

Name = str | PathLike[str]
Device = torch.device | str
DType = torch.dtype | str

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def resolve_device(device: Device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=device)
        probe.item()  # The meta device makes tensors, and holds no values.
    except (RuntimeError, AssertionError, ImportError) as error:  # Which one depends on torch's build.
        raise InputError(f"cannot use device {str(device)!r}: {_first_line(error)}") from error
    return probe.device


def resolve_dtype(dtype: DType | None, device: torch.device) -> DType:
    if dtype is None:
        # Most processors are slow at half precision.
        return torch.float32 if device.type == "cpu" else "auto"
    if dtype == "auto" or isinstance(dtype, torch.dtype):
        return dtype
    if dtype not in DTYPES:
        raise InputError(f"dtype must be {', '.join(DTYPES)} or auto, not {dtype!r}")
    return DTYPES[dtype]


def load_tokenizer(name: Name, **options: Any) -> PreTrainedTokenizerBase:
    tokenizer: PreTrainedTokenizerBase = _load(AutoTokenizer, name, **options)
    # With no tokenizer files, transformers makes one that has only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise OSError(f"cannot load model {str(name)!r}: it has no tokenizer files")
    return tokenizer


def load_config(name: Name) -> Any:
    return _load(AutoConfig, name)


def load_model(name: Name, device: torch.device, dtype: DType, **options: Any) -> PreTrainedModel:
    return cast(PreTrainedModel, _load(AutoModelForCausalLM, name, dtype=dtype, **options).to(device))


def _load(loader: Any, name: Name, **options: Any) -> Any:
    try:
        # Left unset, transformers would stop to ask whether it may run a repository's code.
        return loader.from_pretrained(name, **{"trust_remote_code": False, **options})
    except Exception as error:  # The hub, safetensors, pickle and JSON each have their own errors.
        raise OSError(f"cannot load model {str(name)!r}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
