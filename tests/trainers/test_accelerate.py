import shutil

import pytest
import torch
from accelerate import Accelerator, ParallelismConfig
from torch.utils.data import DataLoader

import asyncpipe as ap
from asyncpipe.huggingface import prepare
from asyncpipe.torch import Loader
from tests.trainers.data import SAMPLES, STEPS, Network, elastic_loader, make_loader, weights, write_files
from tests.trainers.ranks import barrier, on_ranks, world


def shares(options):
    accelerator = Accelerator(cpu=True)
    found = []
    for cls in (DataLoader, Loader):
        loader = cls(range(21), 4, **options)
        torch.manual_seed(0)
        loader = accelerator.prepare(loader)
        found.append(
            [[batch.tolist() for batch in each] for each in (loader, accelerator.skip_first_batches(loader, 1))]
        )
    return found


@pytest.mark.parametrize("options", [{"shuffle": True}, {"drop_last": True}], ids=str)
def test_ranks_get_the_shares_that_a_dataloader_gives_them(options):
    (theirs, ours), (other_theirs, other_ours) = on_ranks(2, shares, options)
    assert (ours, other_ours) == (theirs, other_theirs) and ours != other_ours


def rebuilt():
    accelerator = Accelerator(cpu=True)
    loader = Loader(ap.range(4).batch(2))
    assert accelerator.prepare(loader) is loader
    with pytest.raises(TypeError, match="cannot be rebuilt"):
        list(accelerator.skip_first_batches(loader, 1))
    for given in (loader, Loader(range(4))):
        with pytest.raises(TypeError, match="cannot be rebuilt"):
            list(accelerator.skip_first_batches(prepare(accelerator, given), 1))
    with pytest.raises(TypeError, match="Loader, not DataLoader"):
        prepare(accelerator, DataLoader([1]))
    only_ours = accelerator.prepare(Loader([1, 2], 2, prefetch_factor=3, persistent_workers=True))
    assert [batch.tolist() for batch in only_ours] == [[1, 2]]
    assert accelerator.prepare(Loader([1, 2], num_workers=ap.AUTOTUNE)).num_workers >= 1
    accelerator.state.device = torch.device("meta")
    assert next(iter(prepare(accelerator, Loader(ap.range(4).batch(2))))).is_meta


def test_a_pipeline_is_never_rebuilt_into_something_else():
    on_ranks(1, rebuilt)


def share_a_model():
    accelerator = Accelerator(cpu=True)
    accelerator.state.parallelism_config = ParallelismConfig(tp_size=2)
    for loader in make_loader("sized", None), make_loader("torch dataset", None):
        with pytest.raises(ValueError, match="ranks that share a model"):
            prepare(accelerator, loader)
    assert list(prepare(accelerator, Loader(ap.range(2), replicated=True))) == [0, 1]


def test_ranks_that_share_a_model_are_not_given_different_batches():
    on_ranks(2, share_a_model)


def train(make, folder, checkpoint=None, epochs=3):
    """Returns the log, and each checkpoint with the length that the log had."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(world()[1] + (1000 if checkpoint else 0))
    network = Network()
    network, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), 0.01))
    loader = prepare(accelerator, make())
    log, saved = [], []

    def save():
        if checkpoint is None:
            saved.append((accelerator.save_state(f"{folder}/{len(saved)}"), len(log)))

    if checkpoint is not None:
        accelerator.load_state(checkpoint)
    for epoch in range(loader.epoch, epochs):
        for batch in loader:
            with accelerator.accumulate(network):
                accelerator.backward(network(batch["x"]))
                optimizer.step()
                optimizer.zero_grad()
            log.append((epoch, loader.epoch, batch["x"].tolist(), accelerator.sync_gradients))
            if accelerator.sync_gradients:
                save()
        log.append("end")
        save()
    barrier()
    return log, saved, weights(network)


def resume_everywhere(kind, pattern, folder):
    whole, saved, final = train(lambda: make_loader(kind, pattern), folder)
    for path, done in saved:
        assert train(lambda: make_loader(kind, pattern), folder, path) == (whole[done:], [], final), path
    return whole


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", ["torch dataset", "sized", "files"])
def test_each_epoch_ends_with_a_step_and_every_saved_state_resumes(kind, size, tmp_path):
    runs = on_ranks(size, resume_everywhere, kind, write_files(tmp_path, 2 * size, STEPS), tmp_path)
    steps = [[entry for entry in log if entry != "end"] for log in runs]
    assert [entry[3] for entry in steps[0]] == [False, True, False, True, True] * 3
    assert all(entry[0] == entry[1] for entry in steps[0])
    assert sorted(int(x) for own in steps for entry in own[:STEPS] for x in entry[2]) == list(range(size * 10))


def elastic_train(kind, pattern, batch, folder, checkpoint):
    return train(lambda: elastic_loader(kind, pattern, batch), folder, checkpoint, epochs=1)[:2]


@pytest.mark.parametrize("kind", ["block_shuffle", "from_partitions"])
def test_two_ranks_resume_on_three(kind, tmp_path):
    pattern = write_files(tmp_path, 12, 6)
    before = on_ranks(2, elastic_train, kind, pattern, 6, tmp_path, None)
    path, done = before[0][1][0]
    after = on_ranks(3, elastic_train, kind, pattern, 3, tmp_path, path)
    logs = [log[:done] for log, _ in before] + [log[:-1] for log, _ in after]
    assert sorted(x for log in logs for entry in log for x in entry[2]) == list(range(72))
    assert logs[-1][-1][3]


def gathered(count):
    accelerator = Accelerator(cpu=True)
    size, rank = world()
    numbers = ap.range(count)
    sources = [
        numbers.shard(size, rank, remainder="pad").batch(2),
        numbers.filter(lambda _: True).shard(size, rank, remainder="pad").batch(2),
        numbers.take(count).map(int).filter(lambda _: True).map(int).shard(size, rank, remainder="pad").batch(2),
        ap.from_iterable(lambda: range(count)).shard(size, rank, remainder="pad").batch(2),
        numbers.batch(2).shard(size, rank, remainder="pad"),
    ]
    for loader in [*map(Loader, sources), Loader(range(count), 2)]:
        tensors, names = [], []
        for batch in prepare(accelerator, loader):
            tensors += accelerator.gather_for_metrics({"x": (batch,)})["x"][0].tolist()
            names += accelerator.gather_for_metrics([str(x) for x in batch.tolist()])
        assert tensors == list(map(int, names)) == list(range(count))
    theirs = accelerator.prepare(DataLoader(range(count), 2))
    assert [x for batch in theirs for x in accelerator.gather_for_metrics(batch).tolist()] == list(range(count))


@pytest.mark.parametrize(("size", "count"), [(1, 5), (2, 9), (3, 10), (3, 11), (3, 12)])
def test_gather_for_metrics_gives_each_sample_once_and_in_order(size, count):
    on_ranks(size, gathered, count)


def after_a_break(folder):
    accelerator = Accelerator(cpu=True)
    loader = prepare(accelerator, Loader(ap.range(5).filter(lambda _: True)))
    for _ in loader:
        break
    assert not accelerator.gradient_state.in_dataloader
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    assert list(loader) == [1, 2, 3, 4]
    (folder / "asyncpipe_loader_0_0.pt").unlink()
    with pytest.warns(ap.PipelineWarning, match="no state for this loader"):
        accelerator.load_state(folder)


def test_the_batch_that_was_read_ahead_is_not_lost_at_a_break(tmp_path):
    on_ranks(1, after_a_break, tmp_path)


def resume_sample(folder, write):
    whole, saved, _ = train(lambda: make_loader("unsized", None), folder)
    path, done = saved[4]
    file = f"{path}/asyncpipe_loader_0_0.pt"
    shutil.copy(*((file, SAMPLES / "accelerate.pt") if write else (SAMPLES / "accelerate.pt", file)))
    assert train(lambda: make_loader("unsized", None), folder, path)[0] == whole[done:]


def test_the_stored_sample_resumes(tmp_path):
    on_ranks(1, resume_sample, tmp_path, False)
