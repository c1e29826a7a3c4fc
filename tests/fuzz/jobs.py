"""The frozen jobs, with a record, a journal or a whole file that is damaged, swapped or lost."""

import contextlib
import shutil

import asyncpipe as ap
from tests.formats.cases import HERE, JOBS, run_job
from tests.fuzz.mutations import clear, spoil_bytes
from tests.sinks.support import lines_in


def spoil(path, others, dice):
    choice = dice.randrange(4)
    if choice == 0:
        path.unlink()
    elif not path.name.startswith("part-"):  # A job checks only the sizes of its whole files.
        path.write_bytes(spoil_bytes(path.read_bytes(), dice) if choice < 3 else dice.choice(others).read_bytes()[1:])
    else:
        path.write_bytes(path.read_bytes()[:-choice])


@contextlib.asynccontextmanager
async def cases(folder):
    samples = sorted(HERE.glob("jobs-v*/*"))
    order = await ap.range(40).shuffle(5, seed=0).to_list()
    job = folder / "job"

    async def case(dice):
        sample = dice.choice(samples)
        shutil.rmtree(job, ignore_errors=True)
        paths = sorted(path for path in shutil.copytree(sample, job).rglob("*") if path.is_file())
        spoil(dice.choice(paths), paths, dice)
        try:
            await run_job(sample.name, job)
        except (ap.DataError, ap.CheckpointError, FileExistsError) as error:
            clear(error)
            return "refused"
        written = await getattr(ap, f"read_{sample.name}")(job / "out/*").to_list()
        assert written == [JOBS[sample.name](n) for n in order if n % 6], "wrong data"
        assert [line["input"][1] for line in lines_in(job / "failed")] == [n for n in order if n % 6 == 0], "wrong data"
        return "read"

    yield case
