from hypothesis import given
from hypothesis import strategies as st

from fastvideo_core.loading.stream import SampleStream


@given(size=st.integers(1, 12), ranks=st.integers(1, 4), per_rank=st.integers(1, 3))
def test_every_epoch_has_every_sample_once_and_ranks_get_equal_shares(size, ranks, per_rank):
    stream = SampleStream(size, ranks * per_rank, seed=0)
    shares = [share for rank in range(ranks) for share in stream.shares(range(size), rank, ranks)]
    assert {len(share) for share in shares} == {per_rank}
    expected = [(position, epoch) for position in range(size) for epoch in range(ranks * per_rank)]
    assert sorted(occurrence for share in shares for occurrence in share) == expected


def test_each_epoch_has_another_order():
    stream = SampleStream(20, 20, seed=0)
    assert len({tuple(each.position for each in stream.step(step)) for step in range(5)}) == 5
