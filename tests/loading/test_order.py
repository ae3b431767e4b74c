"""The order of crops: its laws for any layout, and how well it mixes at the paper's size."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from ocularshards.loading.order import Order
from ocularshards.shards import read as layout
from ocularshards.shards.read import Groups


def dealt(size, shards, blocks_each, seed=0):
    """Each crop's block, where crops lie in them at random, and their groups."""
    blocks = np.random.default_rng(seed).integers(shards * blocks_each, size=size, dtype=np.int32)
    return blocks, Groups.of(blocks, np.arange(shards + 1) * blocks_each)


def epoch_of(order, epoch, share=None):
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    return np.stack([order.crops(step, share or range(order.batch_size)) for step in steps])


@given(st.integers(1, 500), st.integers(1, 9), st.integers(1, 4), st.integers(1, 60))
def test_groups_are_the_crops_of_each_block_in_order(size, shards, blocks_each, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_CHUNK", chunk)
        blocks, groups = dealt(size, shards, blocks_each)
    for block in range(shards * blocks_each):
        assert np.array_equal(groups[block], np.flatnonzero(blocks == block))


@given(
    size=st.integers(16, 900),
    batch_size=st.integers(8, 16),
    window=st.integers(1, 8),
    shards=st.integers(1, 30),
    ranks=st.integers(1, 8),
    seed=st.integers(0, 2**32 - 1),
    epoch=st.integers(0, 3),
)
def test_any_number_of_ranks_sees_the_same_batches_and_no_crop_twice(
    size, batch_size, window, shards, ranks, seed, epoch
):
    _, groups = dealt(size, shards, 3)
    order = Order(size, batch_size, seed, groups, window)
    whole, shares = epoch_of(order, epoch), [order.share(rank, ranks) for rank in range(ranks)]
    assert len(np.unique(whole)) == whole.size == size - size % batch_size
    # Each from an order of its own, and backwards, so that no state can help.
    for share in shares:
        own, last = Order(size, batch_size, seed, groups, window), (epoch + 1) * order.steps_per_epoch - 1
        for back in range(0, len(whole), 7):
            assert np.array_equal(own.crops(last - back, share), whole[-1 - back, share.start : share.stop])
    draws = np.concatenate([order.draws(epoch, share, 3) for share in shares])
    assert np.array_equal(draws, order.draws(epoch, range(batch_size), 3))
    owned = np.concatenate([order.blocks_of(share, epoch) for share in shares])
    assert sorted(owned) == list(range(3 * shards))


def test_the_orders_are_pinned_and_adjacent_seeds_share_no_epoch():
    """If these change, stored runs no longer go on where they stopped."""
    assert Order(10, 10, 7).crops(1, range(10)).tolist() == [9, 0, 8, 6, 7, 1, 3, 4, 2, 5]
    assert Order(60, 8, 7, dealt(60, 5, 2)[1], 3).crops(9, range(8)).tolist() == [2, 35, 7, 32, 8, 13, 59, 50]
    assert not np.array_equal(Order(99, 99, 7).crops(1, range(99)), Order(99, 99, 8).crops(0, range(99)))


@given(st.integers(0, 2**32 - 1), st.integers(0, 200))
def test_one_window_over_all_is_the_plain_shuffle_of_format_1(seed, epoch):
    assert np.array_equal(
        epoch_of(Order(50, 10, seed), epoch).ravel(), np.random.default_rng([seed, epoch]).permutation(50)
    )


@pytest.mark.parametrize("window", [4, 48])
def test_a_window_mixes_as_well_as_a_shuffle_of_the_whole_set(window):
    size, identities = 192_000, 860
    order = Order(size, 128, 0, dealt(size, 24, 32)[1], window)
    # The crops are numbered by identity, as in an index.
    first = epoch_of(order, 0)
    in_a_batch = np.mean([len(np.unique(batch * identities // size)) for batch in first])
    assert in_a_batch == pytest.approx(identities * (1 - (1 - 1 / identities) ** 128), rel=0.003)
    places = np.empty((12, size))
    for epoch, row in enumerate(places):
        row[epoch_of(order, epoch)] = (np.arange(len(first))[:, None] + 0.5) / len(first)
    # For independent, uniform places these are 1/3 and the root of 1/12.
    assert np.abs(np.diff(places, axis=0)).mean() == pytest.approx(1 / 3, rel=0.05)
    assert np.sqrt(places.var(axis=0, ddof=1).mean()) == pytest.approx(12**-0.5, rel=0.03)


@pytest.mark.parametrize("nodes", range(2, 11))
def test_a_node_reads_little_more_than_its_share_of_the_blocks(nodes):
    blocks, groups = dealt(100_000, 233, 8)
    order = Order(100_000, 128 * nodes, 0, groups, 48)
    for node in range(nodes):
        share = order.share(node, nodes)
        read = len(np.unique(blocks[epoch_of(order, 1, share)])) / (233 * 8)
        assert read <= 1.26 / nodes and read == pytest.approx(order.share_read(share), rel=0.05)


def test_a_shard_is_read_whole_within_one_stretch_of_the_epoch():
    blocks, groups = dealt(200_000, 200, 4)
    shards = blocks[epoch_of(Order(200_000, 120, 0, groups, 12), 0)] // 4
    steps_in_use = [np.count_nonzero((shards == shard).any(axis=1)) for shard in range(200)]
    # A shard has about 1,000 crops, and a lane gives ten a step.
    assert max(steps_in_use) < 115
