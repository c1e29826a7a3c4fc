"""`gather_state`, and loaders in a process group."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DistributedSampler

import asyncpipe as ap
from asyncpipe.torch import Loader, gather_state
from tests.trainers.data import Noisy, elastic_loader, make_loader, write_files
from tests.trainers.ranks import on_ranks, world


def values(batches):
    return [x for batch in batches for x in batch["x"].tolist()]


def through_dcp(kind, pattern, folder):
    loader = make_loader(kind, pattern)
    list(loader)
    states = [gather_state(loader)]
    seen = []
    for batch in loader:
        seen.append(batch)
        states.append(gather_state(loader))
    following = values(loader)
    for done, state in enumerate(states):
        dcp.save({"loader": state}, checkpoint_id=f"{folder}/{done}")
        restarted = make_loader(kind, pattern)
        loaded = {"loader": restarted.state_dict()}
        dcp.load(loaded, checkpoint_id=f"{folder}/{done}")
        restarted.load_state_dict(loaded["loader"])
        assert (values(restarted), values(restarted)) == (values(seen[done:]), following)
    return states, following


@pytest.mark.parametrize("kind", ["files", "stateful stream", "workers"])
def test_a_gathered_state_survives_a_distributed_checkpoint(kind, tmp_path):
    (states, following), (other_states, other_following) = on_ranks(
        2, through_dcp, kind, write_files(tmp_path, 4, 5), tmp_path
    )
    assert states == other_states and following != other_following


def step_once(kind, pattern, state):
    loader = elastic_loader(kind, pattern, 12 // world()[0])
    if state is not None:
        loader.load_state_dict(state)
    return values([next(iter(loader))]), gather_state(loader)


@pytest.mark.parametrize("kind", ["block_shuffle", "from_partitions"])
def test_each_step_may_be_on_another_number_of_ranks(kind, tmp_path):
    pattern = write_files(tmp_path, 12, 6)
    seen, state = [], None
    for size in (2, 3, 1, 2, 1, 3):
        results = on_ranks(size, step_once, kind, pattern, state)
        seen += [x for own, _ in results for x in own]
        state = results[0][1]
    assert sorted(seen) == list(range(72))


def make_sampled():
    return Loader(range(12), 2, sampler=DistributedSampler(range(12)))


def states_to_refuse(pattern):
    loaders = [make_loader("files", pattern), make_loader("stateful stream", None), make_sampled()]
    for loader in loaders:
        next(iter(loader))
    return [gather_state(loader) for loader in loaders]


def refuse(pattern, states):
    for loader, state in zip(
        [make_loader("files", pattern), make_loader("stateful stream", None), make_sampled()], states, strict=True
    ):
        loader.replicated = False
        with pytest.raises(ap.CheckpointError, match="2 ranks"):
            loader.load_state_dict(state)


def test_what_cannot_be_divided_anew_is_refused(tmp_path):
    pattern = write_files(tmp_path, 6, 5)
    on_ranks(3, refuse, pattern, on_ranks(2, states_to_refuse, pattern)[0])


def in_a_group(early):
    _, rank = world()
    assert list(early) == [rank, rank + 2]
    if rank:  # It would wait for ever if it communicated.
        early.state_dict()
    unsaveable = Loader(ap.from_iterable(lambda: range(3)) if rank else ap.range(3), replicated=True)
    next(iter(unsaveable))
    with pytest.raises(ap.CheckpointError, match="rank 1: .*replayable"):
        gather_state(unsaveable)

    sampled = make_sampled()
    batches = iter(sampled)
    next(batches)
    states = [sampled.state_dict()]
    torch.distributed.broadcast_object_list(states)
    restarted = make_sampled()
    restarted.load_state_dict(states[0])
    assert torch.cat(list(restarted)).tolist() == torch.cat(list(batches)).tolist()

    torch.manual_seed(0)
    return values(Loader(Noisy(2), num_workers=1))


def sharded(size, rank):
    return ap.range(4).shard(size, rank)


def test_loaders_in_a_process_group():
    early = Loader(sharded)
    assert len(early) == 4
    first, second = on_ranks(2, in_a_group, early)
    assert first != second  # The ranks have one seed, and yet their workers draw different values.
