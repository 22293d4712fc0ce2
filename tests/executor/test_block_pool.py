import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tokenloom_executor.cache.pool import BlockPool

TOTAL = 6
keys = st.sampled_from([bytes([number]) for number in range(8)])


class PoolMachine(RuleBasedStateMachine):
    """Tracks every hold, and what each page was last written with."""

    def __init__(self):
        super().__init__()
        self.pool = BlockPool(TOTAL)
        self.holds, self.contents = [], {}

    @precondition(lambda self: self.pool.available)
    @rule(key=keys, publish=st.booleans())
    def write(self, key, publish):
        page = self.pool.take()
        assert page not in self.holds
        self.holds.append(page)
        self.contents[page] = key
        if publish:
            self.pool.publish(key, page)
            assert self.pool.find(key) is not None

    @rule(key=keys)
    def share(self, key):
        if (page := self.pool.find(key)) is not None:
            assert self.contents[page] == key
            self.pool.share(page)
            self.holds.append(page)

    @precondition(lambda self: self.holds)
    @rule(place=st.integers(0, 100))
    def release(self, place):
        self.pool.release([self.holds.pop(place % len(self.holds))])

    @rule()
    def clear(self):
        self.pool.forget_all()
        assert self.pool.cached == 0

    @invariant()
    def every_page_is_accounted_for(self):
        assert self.pool.available + len(set(self.holds)) == TOTAL
        assert [self.pool.holders(page) for page in range(TOTAL)] == [
            self.holds.count(p) for p in range(TOTAL)
        ]


TestPoolNeverLeaksOrMixesPages = PoolMachine.TestCase
TestPoolNeverLeaksOrMixesPages.settings = settings(max_examples=60)


def test_a_second_release_is_caught():
    pool = BlockPool(1)
    page = pool.take()
    pool.release([page])
    with pytest.raises(AssertionError, match="twice"):
        pool.release([page])


def test_a_sequence_is_evicted_from_its_end():
    pool = BlockPool(3)
    pages = [pool.take() for _ in range(3)]
    for page in pages:
        pool.publish(bytes([page]), page)
    pool.release(pages)
    assert [pool.take() for _ in range(3)] == pages[::-1]
