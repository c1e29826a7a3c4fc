import pytest

from tests.chaos.case import RARE, Case
from tests.chaos.lab import Lab

pytestmark = pytest.mark.keeps_resources  # idle workers, for the next case; each case checks for itself what is left


@pytest.fixture(scope="module")
def lab():
    with Lab() as lab:
        yield lab


def run(case):
    text = f"seed {case.where[0]}: {case}"
    try:
        case.run()
    except BaseException as error:
        error.add_note(text)
        raise


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_usual_cases(lab, first):
    for seed in range(first, first + 20):
        run(Case(lab, seed))


@pytest.mark.parametrize("rarity", RARE)
def test_rare_cases(lab, rarity):
    for seed in range(200, 202 if rarity == "new process" else 206):
        run(Case(lab, seed, [rarity]))
