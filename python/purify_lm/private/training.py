"""Fine-tuning one model on one set of examples.

The result depends on the examples, the settings and the seed, and on nothing else: no optimiser state, step
count or random stream is shared between calls. Every mechanism's promise rests on that.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import torch
from numpy.random import default_rng
from torch import Tensor
from transformers import PreTrainedModel

from purify_lm.private.body import Body, frozen_layers
from purify_lm.private.examples import tokenize
from purify_lm.private.packing import Example, Rows, Tokens, pack
from purify_lm.private.ranges import AT_LEAST_ONE, POSITIVE, check_fields

__all__ = ["OnStep", "Training", "backward", "fit", "tokenize"]

HEAD_CHUNK = 256  # positions whose logits exist at one time
MAX_STEP_TOKENS = 4096
MAX_EPOCHS = 5
PHRASE = 4  # tokens
PHRASES = 20_000  # Only so many are compared, as any text repeats itself if there is enough of it.

OnStep = Callable[[int, int, float], None]  # steps done, steps in all, loss


@dataclass(frozen=True)
class Training:
    """Each model makes `epochs` passes over its own examples, and stops early at `max_steps`.

    Attributes:
        epochs: by default from 1 to 5, and more the more that the examples repeat each other's phrases.
        learning_rate: AdamW's peak rate. By default it is 0.003 for a run of up to 36 steps, and less for a
            longer one. The default also comes with less momentum than usual.
        batch_size: rows of `sequence_length` tokens in a step. By default a step grows with the square root
            of the data, so that a small part still gets enough steps.
        sequence_length: longer examples are cut into pieces of this many tokens.
        layers: how many of the top layers are adapted. By default, all of them.
    """

    epochs: int | None = None
    max_steps: int | None = None
    learning_rate: float | None = None
    rank: int = 16
    batch_size: int | None = None
    sequence_length: int = 1024
    bfloat16: bool = False
    layers: int | None = None

    def __post_init__(self) -> None:
        check_fields(self, rank=AT_LEAST_ONE, sequence_length=AT_LEAST_ONE)
        optional = dict.fromkeys(["epochs", "max_steps", "batch_size", "layers"], AT_LEAST_ONE)
        optional["learning_rate"] = POSITIVE
        check_fields(self, **{name: own for name, own in optional.items() if getattr(self, name) is not None})


def fit(
    model: PreTrainedModel,
    documents: Sequence[Tokens | Example],
    training: Training,
    seed: int,
    on_step: OnStep | None = None,
) -> None:
    """Trains whichever of the model's parameters require gradients, with AdamW and no dropout."""
    length = min(training.sequence_length, model.config.max_position_embeddings)
    random = default_rng([seed, 1])
    pieces = [piece for document in documents for piece in Example.of(document).pieces(length)]
    epochs, shape = training.epochs or default_epochs(pieces), _shape(pieces, training.batch_size, length)
    passes = (pack((pieces[at] for at in random.permutation(len(pieces))), *shape) for _ in range(epochs))
    batches = list(islice(chain.from_iterable(passes), training.max_steps))

    body = Body(model.eval(), frozen_layers(model) if epochs > 1 else 0)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    peak, betas = _pace(training.learning_rate, len(batches))
    optimizer = torch.optim.AdamW(weights, betas=betas, weight_decay=0.0, fused=True)
    warmup = 1 + len(batches) // 10
    for step, rows in enumerate(batches):
        ramp = min((step + 1) / warmup, (len(batches) - step) / (len(batches) - warmup + 1))
        optimizer.param_groups[0]["lr"] = peak * ramp
        loss = backward(body, rows, training.bfloat16)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if on_step:
            on_step(step + 1, len(batches), loss)


@torch.enable_grad()
def backward(body: Body, rows: Rows, bfloat16: bool = False) -> float:
    """Adds the gradient of the mean cross-entropy to the parameters, and returns that loss.

    The vocabulary is much of a small model's work. So the head sees only the tokens that carry loss, a chunk
    at a time, and their logits become their own gradient in place.
    """
    device, head = body.model.device, body.model.get_output_embeddings()
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=bfloat16)
    with autocast:
        hidden, targets = body(rows)
    detached = hidden.detach().requires_grad_()
    loss = torch.zeros((), device=device)
    for states, wanted in zip(detached.split(HEAD_CHUNK), targets.split(HEAD_CHUNK), strict=True):
        with autocast:
            logits: Tensor = head(states)
        gradient = logits.detach()
        torch.softmax(gradient, dim=-1, out=gradient)
        at = torch.arange(len(wanted), device=device), wanted
        loss -= gradient[at].float().clamp(min=1e-38).log().sum()
        gradient[at] -= 1
        logits.backward(gradient.div_(len(targets)))
    hidden.backward(detached.grad)
    return float(loss) / len(targets)


def default_epochs(pieces: Sequence[Example]) -> int:
    """One pass, and one more for each eighth of the phrases that occur twice or more.

    Answers that recur take several passes to learn. A second pass over prose only memorises it, and then
    members disagree.
    """
    phrases = (
        tuple(piece.ids[end - PHRASE : end])
        for piece in (pieces[at] for at in default_rng(0).permutation(len(pieces)))
        for end in range(PHRASE, len(piece.ids) + 1)
        if piece.learnt[end - 1]
    )
    counts = Counter(islice(phrases, PHRASES)).values()
    repeated = sum(count for count in counts if count > 1)
    return min(1 + 8 * repeated // max(1, sum(counts)), MAX_EPOCHS)


def quorum_strength(examples: Sequence[Example]) -> float:
    """How much stronger than it was trained a member of a Quorum should be.

    With little text, training stops short, since more would learn mostly noise. The other members outvote
    that noise, so what they share can count for more.
    """
    return 1 + 16 / math.sqrt(max(sum(sum(example.learnt) for example in examples), 4096))


def _pace(rate: float | None, steps: int) -> tuple[float, tuple[float, float]]:
    """AdamW's peak rate and betas. A rate that a user brings was tuned with the usual betas.

    A member may have only some tens of steps, which the usual momentum would lag behind. Noise adds up as
    the square root of the steps, so a short run can also afford a higher rate.
    """
    return (rate, (0.9, 0.999)) if rate else (0.018 / math.sqrt(max(steps, 36)), (0.5, 0.99))


def _shape(pieces: Sequence[Example], batch_size: int | None, length: int) -> tuple[int, int]:
    """A step's rows, and the tokens in each."""
    if batch_size:
        return batch_size, length
    tokens = min(2 * math.isqrt(sum(piece.size for piece in pieces)), MAX_STEP_TOKENS)
    return max(1, tokens // length), min(tokens, length)
