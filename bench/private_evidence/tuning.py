"""The adapters that the utility study compares. All of them are trained on the same windows."""

from dataclasses import replace
from itertools import chain

from bench.private_evidence.corpora import Sample
from bench.private_evidence.dp_sgd import fit_privately, noise_multiplier
from bench.private_evidence.presets import ADAPTERS, DELTA
from bench.private_evidence.workshop import Workshop
from purify_lm.private.adapters import Adapter, LowRank, load_adapter, new_adapter
from purify_lm.storage import publishing

STRENGTHS = (0.125, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5, 4.0, 6.0, 9.0)


def train_members(shop: Workshop, sample: Sample) -> list[Adapter]:
    """An adapter for each half, at the learning rate that suits the first half best."""
    preset, halves = shop.preset, 2 * shop.preset.parts

    def member(half: int, rate: float) -> Adapter:
        training = replace(
            ADAPTERS,
            epochs=preset.epochs,
            learning_rate=rate,
            batch_size=preset.member_batch,
            sequence_length=preset.window,
        )
        return shop.train(f"half-{half}-{rate}", list(chain(*sample.users[half::halves])), training, half)

    losses = shop.results.get(
        "learning rates",
        lambda: shop.losses([member(0, rate) for rate in preset.learning_rates], sample.validation),
    )
    _, best = min(zip(losses, preset.learning_rates, strict=True))
    return [member(half, best) for half in range(halves)]


def train_plain(shop: Workshop, sample: Sample) -> Adapter:
    preset = shop.preset
    training = replace(
        ADAPTERS, epochs=preset.epochs, batch_size=2 * preset.member_batch, sequence_length=preset.window
    )
    return _at_its_best(shop, sample, "plain", shop.train("plain", list(chain(*sample.users)), training, 0))


def train_dp_sgd(shop: Workshop, sample: Sample, epsilon: float) -> Adapter:
    preset, name = shop.preset, f"dp-sgd-{epsilon:g}"
    rate, steps = 1 / preset.dp_sgd_steps, preset.epochs * preset.dp_sgd_steps
    noise = shop.results.get(f"noise of {name}", lambda: noise_multiplier(epsilon, DELTA, rate, steps))
    if shop.lacks(name):
        with new_adapter(shop.model, ADAPTERS.rank, preset.seed) as wrapped:
            fit_privately(shop.model, sample.users, noise, rate, steps, preset.seed)
            with publishing(shop.folder / name) as draft:
                wrapped.save_pretrained(str(draft), save_embedding_layers=False)
    return _at_its_best(shop, sample, name, load_adapter(shop.folder / name))


def strengthened(adapter: Adapter, strength: float) -> Adapter:
    return {layer: LowRank(down, up * strength) for layer, (down, up) in adapter.items()}


def _at_its_best(shop: Workshop, sample: Sample, name: str, adapter: Adapter) -> Adapter:
    """Scales a baseline's update to suit the validation text, in place of a costly search for its rate."""
    scaled = [strengthened(adapter, strength) for strength in STRENGTHS]
    losses: list[float] = shop.results.get(
        f"strengths of {name}", lambda: shop.losses(scaled, sample.validation)
    )
    return scaled[losses.index(min(losses))]
