from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import NoRoomError
from plait.memory.pool import Pool

PAGES = 12


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["allocate", "share", "release", "recycle"]), st.integers(0, 6)), min_size=10)
)
def test_the_pool_gives_the_lowest_pages_that_nobody_held_at_the_last_recycling(actions):
    pool, tables, taken = Pool(PAGES), [], set()
    for action, number in actions:
        free = sorted(set(range(PAGES)) - taken)
        if action == "allocate" and number > len(free):
            with pytest.raises(NoRoomError):
                pool.allocate(number)
        elif action == "allocate":
            tables.append(pool.allocate(number))
            assert list(tables[-1]) == free[:number]
            taken.update(tables[-1])
        elif action == "share" and tables:
            tables.append(tables[number % len(tables)][:number])
            pool.share(tables[-1])
        elif action == "release" and tables:
            pool.release(tables.pop(number % len(tables)))
        elif action == "recycle":
            pool.recycle()
            taken = {page for table in tables for page in table}
        holders = Counter(page for table in tables for page in table)
        assert pool.holders.tolist() == Pool(PAGES, tables).holders.tolist() == [holders[n] for n in range(PAGES)]
        assert (pool.held, pool.free) == (len(holders), PAGES - len(taken))
