"""Quorum, as in csrc/common/quorum.h. Members' log-probabilities stay in registers, and are never written.

`agree` sums each slice. A plain draw then picks a slice, and reads only that one again. Where a mask, a
filter or a high temperature may act on the agreement, `write_agreement` hands it on as one model's logits.
"""

import triton
import triton.language as tl

from purify_ext.triton.mix_sample import invert, uniform_of
from purify_ext.triton.settings import INF, LOG2E, per_row
from purify_ext.triton.softmax import mass_of, merge, normaliser
from purify_ext.triton.stack import logits_of
from purify_ext.triton.tiling import locate, tokens_of

ERR_LOW = 1 + 2.0**-21  # outweighs rounding, which could lift a very unlikely token past its ceiling
ROUNDING = tl.constexpr(1e-6)  # an agreed mass this near to 1 counts as 1
WHOLE = tl.constexpr(2.0**56)  # a probability of 1, as an integer

# A model's row of `norms`. It has a vote only at a temperature of 0, and a bad model's log-total is NaN.
TOP, SLOPE, LOG_TOTAL, VOTE, NORMS = map(tl.constexpr, range(5))
# A slice's row of `sums`: three masses, and how many of the tokens that the members agree on are allowed.
AGREED, ROOM, BASE, KEPT, SUMS = map(tl.constexpr, range(5))


@triton.jit(do_not_specialize=["count", "stride", "slices"])
def settle(
    count: tl.tensor,
    stack: tl.tuple,
    temperature: tl.float64,
    temperatures: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    slices: tl.tensor,
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fills `norms`, so that no slice has to merge every model's summaries."""
    term, live = locate(count, LANES)
    row, m = term // stack.number, term % stack.number
    scale = tl.load(stack.scales + row)
    tops, _, top, total = merge(stack.summaries + term * slices * 2, slices, scale, SLICES)
    slope, log_total = normaliser(total, scale)

    votes = per_row(temperature, temperatures, row * stride) == 0
    ids = tokens_of(
        tl.min(tl.where(tops == top, tl.arange(0, SLICES)[None, :], slices), 1, keep_dims=True), BLOCK
    )
    best = logits_of(stack, row, m, ids, tl.where(votes, vocab, 0)) == top
    vote = tl.where(votes, tl.min(tl.where(best, ids, vocab), 1, keep_dims=True), -1)

    out = stack.norms + term * NORMS
    tl.store(out + TOP, top, live)
    tl.store(out + SLOPE, slope, live)
    tl.store(out + LOG_TOTAL, log_total, live)
    tl.store(out + VOTE, vote.to(tl.float32), live)


@triton.jit
def _read(
    stack: tl.tuple, row: tl.tensor, m: tl.tensor, ids: tl.tensor, vocab: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """One model's log-probabilities, and whether it is sound. One that votes is sure of its best token."""
    norms = stack.norms + (row * stack.number + m) * NORMS
    log_total, vote = tl.load(norms + LOG_TOTAL), tl.load(norms + VOTE).to(tl.int32)
    gaps = logits_of(stack, row, m, ids, vocab) - tl.load(norms + TOP)
    logprobs = tl.where(vote < 0, gaps * tl.load(norms + SLOPE) - log_total, tl.where(ids == vote, 0, -INF))
    return logprobs, log_total < INF


@triton.jit
def _agreed(
    public: tl.tuple, members: tl.tuple, row: tl.tensor, ids: tl.tensor, vocab: tl.tensor, RANK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The members' RANK-th lowest log-probability, and the public model's. Both are -inf in a bad row."""
    base, valid = _read(public, row, 0, ids, vocab)
    base = tl.where(valid, base, -INF)
    lowest = (tl.full(ids.shape, INF, tl.float32),) * RANK
    for m in range(members.number):
        logprobs, sound = _read(members, row, m, ids, vocab)
        lowest = _insert(lowest, tl.where(sound, logprobs, base))
    return tl.where(valid, lowest[RANK - 1], -INF), base


@triton.jit
def _insert(lowest: tl.tuple, value: tl.tensor) -> tl.tuple:
    """Keeps a list in rising order, and drops its highest."""
    kept = lowest[:0]
    for i in tl.static_range(len(lowest)):
        kept += (tl.minimum(lowest[i], value),)
        value = tl.maximum(lowest[i], value)
    return kept


@triton.jit(do_not_specialize=["count", "slices"])
def agree(
    count: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    public: tl.tuple,
    members: tl.tuple,
    allowed: tl.tensor,
    allowed_stride: tl.tensor,
    vocab: tl.tensor,
    slices: tl.tensor,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fills `sums`, and writes the agreed log-probabilities too if there is an `out`."""
    item, live = locate(count, LANES)
    row, ids = item // slices, tokens_of(item % slices, BLOCK)
    agreed, base = _agreed(public, members, row, ids, vocab, RANK)
    own, other = (tl.exp(agreed) * WHOLE).to(tl.int64), (tl.exp(base) * WHOLE).to(tl.int64)
    tl.store(sums + item * SUMS + AGREED, tl.sum(own, 1, keep_dims=True), live)
    tl.store(sums + item * SUMS + ROOM, tl.sum(tl.maximum(other - own, 0), 1, keep_dims=True), live)
    tl.store(sums + item * SUMS + BASE, tl.sum(other, 1, keep_dims=True), live)
    if out is not None:
        kept = agreed > -INF
        if allowed is not None:
            kept &= tl.load(allowed + row * allowed_stride + ids, ids < vocab, other=0) != 0
        tl.store(sums + item * SUMS + KEPT, tl.sum(kept.to(tl.int32), 1, keep_dims=True), live)
        tl.store(out + row * vocab + ids, agreed, live & (ids < vocab))


@triton.jit
def _column(
    sums: tl.tensor, row: tl.tensor, slices: tl.tensor, COLUMN: tl.constexpr, SLICES: tl.constexpr
) -> tl.tensor:
    part = tl.arange(0, SLICES)[None, :]
    return tl.load(sums + (row * slices + part) * SUMS + COLUMN, part < slices, other=0)


@triton.jit
def _weights(sums: tl.tensor, row: tl.tensor, slices: tl.tensor, SLICES: tl.constexpr) -> tl.tuple:
    """What q takes of the agreed probabilities, of the room above them, and of the public model."""
    agreed = tl.sum(_column(sums, row, slices, AGREED, SLICES), 1, keep_dims=True).to(tl.float64) / WHOLE
    room = tl.sum(_column(sums, row, slices, ROOM, SLICES), 1, keep_dims=True).to(tl.float64) / WHOLE
    full = agreed >= 1 - ROUNDING
    gate = tl.where(agreed > 0.5 + ROUNDING / 2, tl.minimum(10 * agreed - 5, 1), 0)
    portion = tl.where(full, 0, gate * tl.minimum((1 - agreed) / room, 1))
    return tl.where(full, 1 / agreed, gate), portion, 1 - gate


@triton.jit
def _agreement(agreed: tl.tensor, base: tl.tensor, weights: tl.tuple) -> tl.tensor:
    """log q, as a share of its ceiling, so that it does not underflow."""
    of_agreed, of_room, of_base = weights
    lift = (of_room + of_base).to(tl.float32)
    base = tl.where(lift > 0, base, -INF)
    agreed = tl.where(of_agreed > 0, agreed, -INF)
    ratio = tl.exp(tl.where(agreed == base, 0, -tl.abs(agreed - base)))
    with_room = (of_agreed - of_room).to(tl.float32) * ratio + lift
    share = tl.where(base > agreed, with_room, of_base.to(tl.float32) * ratio + of_agreed.to(tl.float32))
    return tl.maximum(agreed, base) + tl.log(share)


@triton.jit(do_not_specialize=["count", "purpose", "slices"])
def draw_agreed(
    count: tl.tensor,
    results: tl.tuple,
    keys: tl.tuple,
    purpose: tl.uint64,
    sums: tl.tensor,
    public: tl.tuple,
    members: tl.tuple,
    vocab: tl.tensor,
    slices: tl.tensor,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, live = locate(count, LANES)
    weights = _weights(sums, row, slices, SLICES)
    masses = tl.zeros((LANES, SLICES), tl.int64)
    for kind in tl.static_range(3):
        masses += (weights[kind] * _column(sums, row, slices, kind, SLICES).to(tl.float64)).to(tl.int64)
    part, uniform = invert(masses, uniform_of(keys, purpose, row, 0))

    ids = tokens_of(part, BLOCK)
    agreed, base = _agreed(public, members, row, ids, vocab, RANK)
    logprobs = _agreement(agreed, base, weights)
    top = tl.max(logprobs, 1, keep_dims=True)
    index, _ = invert(mass_of(logprobs, top, tl.full(row.shape, LOG2E, tl.float32)), uniform)
    token = part * BLOCK + index
    logprob = tl.max(tl.where(ids == token, logprobs, -INF), 1, keep_dims=True)
    tl.store(results[0] + row, tl.where(top > -INF, token, -1), live)
    tl.store(results[1] + row, tl.where(top > -INF, logprob, INF - INF), live)


@triton.jit(do_not_specialize=["count", "stride", "slices"])
def write_agreement(
    count: tl.tensor,
    scores: tl.tensor,
    remaining: tl.tensor,
    sums: tl.tensor,
    public: tl.tuple,
    temperature: tl.float64,
    temperatures: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    slices: tl.tensor,
    BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Turns the agreed log-probabilities into q's, in place, and gives the temperature that is still to act.

    If the gate is shut, or the mask leaves the members nothing, a row gets the public model's own logits.
    """
    item, live = locate(count, LANES)
    row, part = item // slices, item % slices
    weights, ids = _weights(sums, row, slices, SLICES), tokens_of(part, BLOCK)
    kept = tl.max(_column(sums, row, slices, KEPT, SLICES), 1, keep_dims=True) > 0
    gate_open = kept & (weights[0] > 0)

    at, inside = scores + row * vocab + ids, live & (ids < vocab)
    base, _ = _read(public, row, 0, ids, vocab)
    logprobs = _agreement(tl.load(at, inside, other=-INF), base, weights)
    tl.store(at, tl.where(gate_open, logprobs, logits_of(public, row, 0, ids, vocab)), inside)
    t = per_row(temperature, temperatures, row * stride)
    tl.store(remaining + row, tl.where(gate_open & (t > 0) & (t < 1), 1, t), live & (part == 0))
