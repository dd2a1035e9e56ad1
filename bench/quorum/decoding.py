"""Runs stacked adapters once for many rules. Answers that start alike share the models' work."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from bench.quorum.rules import Rule
from purify_lm.private.packing import NO_TARGET, Example, collate, pack
from purify_lm.sources.compat import CACHE_NAME

ROW = 256  # Tokens in a pass.


@torch.inference_mode()
def answers(
    stacked: PreTrainedModel,
    prompt: Sequence[int],
    rules: Sequence[Rule],
    done: Callable[[list[int]], bool],
    generator: torch.Generator,
) -> list[list[int]]:
    """One answer for each of the rules. Repeat a rule for more."""
    cache: Any = DynamicCache()
    inputs = torch.tensor([prompt])
    outputs: list[list[int]] = [[] for _ in rules]
    row_of = dict.fromkeys(range(len(rules)), 0)  # Of the answers still going.
    while row_of:
        logits = stacked(inputs, **{CACHE_NAME: cache}, logits_to_keep=1).logits
        logits = logits.view(-1, len(inputs), logits.shape[-1]).roll(1, 0)
        wanted = {(rules[at], row) for at, row in row_of.items()}
        totals = {(rule, row): rule(logits[:, row, None])[0].exp().cumsum(0) for rule, row in wanted}
        branches: dict[tuple[int, int], int] = {}
        for at, row in list(row_of.items()):
            total = totals[rules[at], row]
            token = int(torch.searchsorted(total, (1 - torch.rand((), generator=generator)) * total[-1]))
            outputs[at].append(token)
            if done(outputs[at]):
                del row_of[at]
            else:
                row_of[at] = branches.setdefault((row, token), len(branches))
        parents, tokens = torch.tensor(list(branches), dtype=torch.int64).view(-1, 2).T
        for layer in cache.layers:  # An adapted layer has a group of rows for each model.
            starts = torch.arange(0, len(layer.keys), len(inputs))
            layer.batch_select_indices((starts[:, None] + parents).flatten())
        inputs = tokens[:, None]
    return outputs


@torch.inference_mode()
def final_states(stacked: PreTrainedModel, examples: Iterable[Example]) -> tuple[Tensor, Tensor]:
    """The [1 + N, T, width] inputs of the head, the public model's first, and the [T] tokens to predict."""
    states, wanted, outputs = [], [], []
    with stacked.base_model.register_forward_hook(lambda _, __, output: outputs.append(output)):
        for rows in pack(examples, 1, ROW):
            tokens, positions, (targets,) = collate(rows, stacked.device)
            stacked(tokens, position_ids=positions, use_cache=False, logits_to_keep=1)
            states.append(outputs.pop().last_hidden_state[:, targets != NO_TARGET].roll(1, 0))
            wanted.append(targets[targets != NO_TARGET])
    return torch.cat(states, 1), torch.cat(wanted)
