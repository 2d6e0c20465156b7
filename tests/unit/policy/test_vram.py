from hypothesis import example, given
from hypothesis import strategies as st

from llamasup.policy.vram import Estimate, Fit, Footprint, judge, share_spilled

sizes = st.integers(1, 2000)


@given(sizes, sizes, sizes, st.booleans(), st.booleans(), st.integers(1, 5000), st.integers(0, 500))
@example(1000, 400, 100, True, False, 1300, 50)  # trimmed
@example(1000, 400, 100, False, True, 1450, 50)  # spills
def test_what_is_not_too_large_is_let_onto_an_empty_card(weights, context, compute, trims, spills, total, reserve):
    trimmed = Footprint(weights, context // 4, compute) if trims else None
    verdict = judge(Estimate(Footprint(weights, context, compute), trimmed, spills), total, reserve, max_spill=0.1)
    assert verdict.fit is Fit.TOO_LARGE or verdict.least_free_bytes <= total
    assert verdict.least_free_bytes <= verdict.ideal_free_bytes
    assert (verdict.fit is Fit.FITS) == (weights + context + compute <= total - reserve)


def test_a_trimmed_context_and_a_small_spill_are_fine_and_a_large_spill_is_not():
    estimate = Estimate(Footprint(1000, 400), Footprint(1000, 0), may_spill=True)
    fits = [judge(estimate, usable + 50, 50, max_spill=0.1).fit for usable in (1400, 1000, 900, 899)]
    assert fits == [Fit.FITS, Fit.TRIMMED, Fit.SPILLS, Fit.TOO_LARGE]


def test_a_measurement_moves_the_trimmed_figure_too():
    corrected = Estimate(Footprint(1000, 400, 100), Footprint(1000, 50, 100)).corrected(1700)
    assert (corrected.asked.total, corrected.trimmed.total) == (1700, 1350)


def test_less_room_first_trims_the_context_and_then_spills():
    verdict = judge(Estimate(Footprint(1000, 400, 100), Footprint(1000, 0, 100), may_spill=True), 5000, 50, 0.1)
    assert [share_spilled(verdict, room) for room in (1550, 1150, 1100)] == [0, 0, 0.05]
    assert share_spilled(judge(Estimate(Footprint(1000)), 5000, 50, 0.1), 1000) == 0
