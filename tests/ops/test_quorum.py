"""quorum_sample and quorum_logprobs: known answers, the ceiling, the order of the options, and the draw."""

from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from purify_ext import mix_sample, quorum_logprobs, quorum_sample, reference
from purify_ext.arguments import Randomness, check_quorum
from purify_ext.dispatch import backend_for
from purify_ext.reference.philox import uniform
from tests.checks import assert_close, assert_fits, assert_probs
from tests.ops import inputs
from tests.ops.inputs import GPT2_VOCAB, TRUSTED, logs, per_row, rows, seeded

pytestmark = pytest.mark.usefixtures("backend")

TWO_AGREE = [0.05, 0.05, 0.1, 0.8], [0.1, 0.1, 0.1, 0.7], [0.3, 0.5, 0.1, 0.1]
WITH_ROOM = [0.1, 0.6, 0.2, 0.1], [0.2, 0.5, 0.1, 0.2], [0.05, 0.05, 0.05, 0.85]
APART = [0.05, 0.7, 0.05, 0.2], [0.05, 0.05, 0.7, 0.2], [0.7, 0.05, 0.05, 0.2]
HALF_OPEN = [0.1, 0.55, 0.1, 0.25], [0.1, 0.1, 0.55, 0.25], [0.55, 0.1, 0.1, 0.25]
OVERLAPPING = [0.45, 0.45, 0.05, 0.05], [0.45, 0.05, 0.45, 0.05], [0.05, 0.45, 0.45, 0.05]


def models(members, batch=1):
    return logs(TRUSTED).expand(batch, -1), logs(*members)[:, None].expand(-1, batch, -1)


def mask(*kept):
    return torch.tensor([token in kept for token in range(4)])


def assert_draws_invert_the_cdf(public, members, options, logprobs):
    randomness = Randomness(*torch.randint(2**62, (2, len(logprobs))))
    sample = quorum_sample(public, members, seeds=randomness.seeds, positions=randomness.positions, **options)
    good = ~logprobs[:, 0].isnan()
    assert (sample.tokens >= 0).equal(good)
    assert sample.logprobs[~good].isnan().all()
    tokens, logprobs, u = sample.tokens[good, None], logprobs[good].double(), uniform(randomness)[good]
    chosen, end = logprobs.gather(1, tokens)[:, 0], logprobs.exp().cumsum(1).gather(1, tokens)[:, 0]
    assert (chosen > -inf).all()
    assert ((end - chosen.exp() - 2e-5 <= u) & (u <= end + 2e-5)).all()
    assert_close(sample.logprobs[good], chosen)


@pytest.mark.parametrize(
    ("members", "options", "expected"),
    [
        (TWO_AGREE, {}, [0.1, 0.1, 0.1, 0.7]),
        (TWO_AGREE, {"quorum": 3}, TRUSTED),
        (TWO_AGREE, {"temperature": 0}, [0, 0, 0, 1]),
        (TWO_AGREE, {"temperature": 0.5}, [0.019231, 0.019231, 0.019231, 0.942308]),
        (WITH_ROOM, {}, [0.175, 0.5, 0.125, 0.2]),
        (HALF_OPEN, {}, [0.3625, 0.275, 0.1875, 0.175]),
        (APART, {}, TRUSTED),
        (APART, {"temperature": 0}, [1, 0, 0, 0]),
        (OVERLAPPING, {}, [0.321429, 0.321429, 0.321429, 0.035714]),
    ],
)
def test_known_answers(members, options, expected):
    logprobs = quorum_logprobs(*models(members), **options)
    assert_probs(logprobs, expected)
    assert_draws_invert_the_cdf(*models(members, 20), options, logprobs.expand(20, -1))


def test_a_high_temperature_and_a_mask_act_on_the_agreement():
    """On the members, either would make them seem to agree."""
    q = rows(0.3625, 0.275, 0.1875, 0.175)
    assert_probs(quorum_logprobs(*models(HALF_OPEN), temperature=2), q.sqrt() / q.sqrt().sum())
    assert_probs(quorum_logprobs(*models(HALF_OPEN), allowed=mask(0, 3)), q * mask(0, 3) / (q[0] + q[3]))


def test_a_secret_digit_that_three_members_partly_guess_leaves_no_trace():
    """Its owner's member is the fourth. If the gate opened at all, a caller who learns q would see it."""
    digits = torch.eye(10)
    guessing = 0.4 * digits[0] + 0.6 * digits[1:4]
    members = 0.99 * torch.cat([digits[:1], guessing, digits[4:7]]) + 0.001
    assert_probs(quorum_logprobs(torch.zeros(1, 10), members.log()[:, None]), [0.1] * 10)


@pytest.mark.parametrize(
    ("temperature", "expected"),
    [(1, [0, 0.6, 0.4, 0]), (0.5, [0, 9 / 13, 4 / 13, 0]), (2, [0, 0.55051, 0.44949, 0]), (0, [0, 1, 0, 0])],
)
def test_a_mask_that_leaves_nothing_goes_on_the_public_model(temperature, expected):
    sure, options = [[0, 0, 0, 1]] * 3, {"temperature": temperature, "allowed": mask(1, 2)}
    logprobs = quorum_logprobs(*models(sure), **options)
    assert_probs(logprobs, expected)
    assert_draws_invert_the_cdf(*models(sure, 20), options, logprobs.expand(20, -1))


def test_a_mask_may_keep_only_what_underflows():
    members = rows([0, -500, -501, -inf]).expand(3, 1, 4)
    assert_probs(
        quorum_logprobs(logs(TRUSTED), members, allowed=mask(1, 2, 3)), [0, 0.731059, 0.268941, 0], 1e-4
    )


def test_a_token_that_only_the_members_allow_survives_a_mask():
    public, members = logs([0.5, 0.5, 0, 0]), logs([0, 0, 0.5, 0.5]).expand(2, 1, 4)
    assert quorum_sample(public, members, allowed=mask(2)).tokens.tolist() == [2]


@pytest.mark.parametrize("temperature", [0, 0.5, 1, 2])
@pytest.mark.parametrize("fault", [[nan, 0, 0, 9], [0, inf, 0, 0], [-inf] * 4])
def test_a_bad_member_counts_as_the_public_model_and_a_bad_public_row_gives_nothing(temperature, fault):
    public, members = (part.clone() for part in models(TWO_AGREE, 3))
    replaced = members.clone()
    members[1, 1], replaced[1, 1] = rows(*fault), public[1]
    public[2] = rows(*fault)
    expected = reference.quorum_logprobs(public, replaced, temperature=temperature)
    assert expected.isnan().all(1).tolist() == [False, False, True]
    assert not expected[0].allclose(expected[1])
    assert_close(quorum_logprobs(public, members, temperature=temperature), expected)
    assert_draws_invert_the_cdf(public, members, {"temperature": temperature}, expected)


def test_a_bad_option_or_an_empty_mask_spoils_only_its_row():
    temperature, allowed = rows(1, -1, nan, inf, 1, 0), torch.arange(6)[:, None].expand(-1, 4) < 4
    for members in (TWO_AGREE, APART):
        options = {"temperature": temperature, "allowed": allowed.contiguous()}
        assert quorum_logprobs(*models(members, 6), **options).isnan().all(1).tolist() == [False] + [True] * 5
        assert (quorum_sample(*models(members, 6), **options).tokens[1:] == -1).all()
    sample = quorum_sample(*models(TWO_AGREE, 2), top_p=rows(2, 0.5))
    assert sample.tokens.tolist() == [-1, 3]


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"temperature": 0.7, "top_k": 9, "top_p": 0.9}])
def test_members_that_disagree_leave_no_trace_in_a_draw(options):
    public, members = torch.randn(8, 1500) * 3, torch.randn(5, 8, 1500) * 6
    sample = quorum_sample(public, members, **options, **seeded(8))
    assert sample.tokens.equal(mix_sample([public], [1], **options, **seeded(8)).tokens)
    assert sample.logprobs.equal(quorum_sample(public, members.flip(2), **options, **seeded(8)).logprobs)


def test_members_that_are_alike_give_their_own_distribution():
    public, member = torch.randn(8, 3000), torch.randn(8, 3000) * 9
    assert_close(quorum_logprobs(public, member.expand(3, -1, -1)), member.double().log_softmax(-1))


def test_every_quorum_of_every_size():
    logits = inputs.related(33, 1, 70, noise=0.2)
    for count in range(2, 33):
        for quorum in range(count // 2 + 1, count + 1, 1 if count in (7, 8, 31, 32) else 5):
            given = logits[0], logits[1 : count + 1]
            expected = reference.quorum_logprobs(*given, quorum=quorum).exp()
            assert_probs(quorum_logprobs(*given, quorum=quorum), expected, 2e-6)


@st.composite
def ensembles(draw):
    """Strided views of members that agree more or less, of which some may push one token, or be broken."""
    count, batch, vocab = draw(st.tuples(st.integers(2, 9), st.integers(1, 3), inputs.vocabularies))
    torch.manual_seed(draw(st.integers(0, 2**31)))
    spread, noise = draw(st.sampled_from([0, 1, 4, 300])), draw(st.sampled_from([0, 1e-3, 0.3, 1, 3]))
    logits = inputs.related(count + 1, batch, vocab, spread, noise) + draw(st.sampled_from([0, -100, 3000]))
    logits[0] += torch.randn(batch, vocab) * draw(st.sampled_from([0, 1, 10]))
    logits[1 : 1 + draw(st.integers(0, count)), :, vocab // 2] += draw(st.sampled_from([5, 50, 1e4]))
    logits[torch.rand(logits.shape) < draw(st.sampled_from([0, 0, 0.1, 0.9]))] = -inf
    logits[draw(st.integers(0, count)), 0, -1] = draw(st.sampled_from([0, 0, nan, inf, -3e38]))
    layout = draw(st.integers(0, 9)), draw(st.sampled_from([0, 5]))
    public = inputs.embedded(logits[0], *layout, draw(st.sampled_from(inputs.DTYPES)))
    members = inputs.embedded(logits.flatten(0, 1), *layout, draw(st.sampled_from(inputs.DTYPES)))
    options = {"quorum": draw(st.integers(count // 2 + 1, count)), "vocab_size": vocab}
    return public, members.unflatten(0, (count + 1, batch))[1:], options


@given(ensembles(), st.sampled_from([1, 1, 0.7, 0.05, 1e-4]))
def test_no_token_passes_its_ceiling(ensemble, temperature):
    public, members, options = ensemble
    vocab = options["vocab_size"]
    base, each = (
        (logits[..., :vocab].double() / temperature).log_softmax(-1) for logits in (public, members)
    )
    agreed = each.where(~each.isnan(), base).kthvalue(len(each) - options["quorum"] + 1, 0).values
    good = ~base[:, 0].isnan()
    logprobs = quorum_logprobs(public, members, temperature=temperature, **options)[good].double()
    assert (logprobs[:, :vocab] <= base.maximum(agreed)[good] + 1e-5).all()
    assert_close(logprobs.exp().sum(1), torch.ones(len(logprobs)))


@given(ensembles(), st.data())
def test_random_cases(ensemble, data):
    public, members, options = ensemble
    batch, vocab = len(public), options["vocab_size"]
    t = torch.as_tensor(data.draw(per_row(batch, [1, 1, 0.6, 0, 1.5])), dtype=torch.float64).expand(batch)
    q = quorum_logprobs(public, members, temperature=t.clamp(max=1), **options)
    expected = reference.quorum_logprobs(public, members, temperature=t.clamp(max=1), **options)
    assert_close(q.exp(), expected.exp())

    # What acts on q magnifies the rounding of its least likely tokens, so it is checked on q as it came out.
    options |= {
        "temperature": t,
        "allowed": data.draw(st.sampled_from([None, torch.rand(batch, vocab) < 0.5])),
    }
    shared = {"vocab_size": vocab, "allowed": options["allowed"]}

    def shaped(**filters):
        own = reference.mix_logprobs([q], [1], temperature=t.clamp(min=1), **shared, **filters)
        return own.where(
            ~own.isnan(), reference.mix_logprobs([public], [1], temperature=t, **shared, **filters)
        )

    assert_close(quorum_logprobs(public, members, **options).exp(), shaped().exp())
    assert_draws_invert_the_cdf(public, members, options, shaped())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
        {"temperature": 1.3, "min_p": 0.02},
        {"temperature": [0, 0.8, 2], "top_k": [0, 0, 3]},
    ],
)
def test_a_real_vocabulary(options):
    logits = inputs.related(8, 3, GPT2_VOCAB + 47) * rows([1], [1], [0.5])
    public, members = logits[0], logits[1:, :, :GPT2_VOCAB]
    assert_close(quorum_logprobs(public, members), reference.quorum_logprobs(public, members))
    options = {
        name: torch.tensor(value) if isinstance(value, list) else value for name, value in options.items()
    }
    actual = quorum_sample(public, members, **options, **seeded(3))
    expected = reference.quorum_sample(public, members, **options, **seeded(3))
    assert actual.tokens.equal(expected.tokens)
    assert_close(actual.logprobs, expected.logprobs)


@pytest.mark.parametrize("noise", [0.3, 1.5])
@pytest.mark.parametrize("temperature", [1, 1.5])
def test_draws_fit_the_distribution(backend, noise, temperature):
    logits = inputs.related(6, 1, 30, 1, noise)
    expected = reference.quorum_logprobs(logits[0], logits[1:], temperature=temperature)[0].exp()
    many, randomness = logits.expand(-1, backend.draws // 4, -1), seeded(backend.draws // 4)
    assert_fits(quorum_sample(many[0], many[1:], temperature=temperature, **randomness).tokens, expected)


@pytest.mark.parametrize("bits", [0, 1])
def test_an_extreme_uniform_never_picks_an_impossible_token(bits):
    logits = torch.full((4, 1, 3000), -inf)
    logits[..., 1020:1030] = inputs.related(4, 1, 10)
    arguments = check_quorum(logits[0], logits[1:], None, 1.0, 0, 1.0, 0.0, None, None)
    tokens, _ = backend_for(logits).quorum_sample(*arguments, inputs.randomness_giving(bits, 1))
    assert tokens.item() == (1029 if bits else 1020)
