"""LoRA adapters, trained with peft and stored as ordinary peft folders."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from purify_lm.errors import InputError
from purify_lm.private.body import decoder_layers
from purify_lm.private.packing import Example, Tokens
from purify_lm.private.training import OnStep, Training, fit
from purify_lm.sources.shared_base import LINEAR
from purify_lm.storage import publishing

if TYPE_CHECKING:
    from peft import PeftModel

NOT_PLAIN = ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "modules_to_save")


class LowRank(NamedTuple):
    """Adds `x @ down @ up` to a linear layer's output."""

    down: Tensor
    up: Tensor


Adapter = dict[str, LowRank]  # By the layer's name in the model.


@contextmanager
def new_adapter(
    model: PreTrainedModel, rank: int, seed: int, layers: int | None = None
) -> Iterator["PeftModel"]:
    """Puts an untrained adapter on the top layers, or all, for a while. The model's weights stay frozen."""
    from peft import LoraConfig, get_peft_model  # Slow to import, and generation does without it.

    top = set(torch.nn.ModuleList(decoder_layers(model)[-(layers or 0) :]).modules())
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=[
            name for name, each in model.named_modules() if each in top and isinstance(each, LINEAR)
        ],
        r=rank,
        lora_alpha=2 * rank,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    wrapped = cast("PeftModel", get_peft_model(model, config))
    try:
        # peft's starting weights come from torch's global generator, which all adapters would share.
        random = np.random.default_rng([seed, 0])
        for name, weight in wrapped.named_parameters():
            if ".lora_A." in name:
                start = random.uniform(-1, 1, weight.shape) / math.sqrt(weight.shape[1])
                weight.detach().copy_(torch.from_numpy(start))
        yield wrapped
    finally:
        wrapped.unload()


def train_adapter(
    model: PreTrainedModel,
    documents: Sequence[Tokens | Example],
    training: Training,
    seed: int,
    folder: Path,
    on_step: OnStep | None = None,
    strength: float = 1.0,
) -> bool:
    """Trains an adapter into a new folder. If it diverges, saves one that does nothing and returns False.

    What it learnt is multiplied by `strength`.
    """
    with new_adapter(model, training.rank, seed, training.layers) as wrapped:
        fit(model, documents, training, seed, on_step)
        for name, parameter in wrapped.named_parameters():
            if ".lora_B." in name:
                parameter.detach().mul_(strength)
        weights = [weight.detach() for weight in wrapped.parameters() if weight.requires_grad]
        finite = all(weight.isfinite().all() for weight in weights)
        if not finite:
            for weight in weights:
                weight.zero_()
        with publishing(folder) as draft:
            wrapped.save_pretrained(str(draft), save_embedding_layers=False)
            (draft / "README.md").unlink(missing_ok=True)  # A blank model card.
    return finite


def load_adapter(folder: Path) -> Adapter:
    """Reads a member of an ensemble's folder, with LoRA's scale folded in."""
    config = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
    if odd := [name for name in NOT_PLAIN if config.get(name)]:
        raise InputError(f"{folder} sets {odd[0]}, so it is not a member as an ensemble stores it")
    scale = config["lora_alpha"] / config["r"]
    weights = load_file(folder / "adapter_model.safetensors")
    layers = [name.removesuffix(".lora_A.weight") for name in weights if name.endswith(".lora_A.weight")]
    return {
        layer.removeprefix("base_model.model."): LowRank(
            weights[f"{layer}.lora_A.weight"].T, weights[f"{layer}.lora_B.weight"].T * scale
        )
        for layer in layers
    }


def is_adapter(folder: Path) -> bool:
    """Otherwise a member is a whole model."""
    return (folder / "adapter_config.json").exists()
