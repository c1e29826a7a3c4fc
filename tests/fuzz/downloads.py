"""The files of a `download_dir`, damaged, swapped or lost. That may cost another fetch, and nothing else."""

import contextlib
import shutil

from tests.fuzz.mutations import spoil_bytes
from tests.support import corpora
from tests.support.http_server import Server


@contextlib.asynccontextmanager
async def cases(folder):
    async def case(dice):
        sound, urls, format = dice.choice(filled)
        shutil.rmtree(folder / "copies", ignore_errors=True)
        paths = sorted(shutil.copytree(sound, folder / "copies").iterdir())
        path = dice.choice(paths)
        data = path.read_bytes()
        match dice.randrange(4):
            case 0:
                path.write_bytes(dice.choice(paths).read_bytes())
            case 1:
                path.unlink()
            case 2:  # With its length kept, the copy's header still fits.
                path.write_bytes(spoil_bytes(data, dice)[: len(data)].ljust(len(data), b"\0"))
            case _:
                path.write_bytes(spoil_bytes(data[:200], dice) + data[200:])
        server.take_traffic()
        budget = dice.choice([None, None, dice.randrange(1, 60_000)])
        assert await read(format, urls, folder / "copies", budget) == list(range(100)), "wrong data"
        return "refused" if server.take_traffic() else "read"

    async def read(format, urls, copies, budget=None):
        dataset = corpora.reader(format, urls, 300).with_options(download_dir=copies, download_budget=budget)
        return [corpora.number_of(record) async for record in dataset]

    with contextlib.closing(Server()) as server:
        filled = []
        for number, (format, compression) in enumerate(corpora.LAYOUTS):
            files = corpora.contents(format, [70, 30], 300, compression)
            urls = [server.add(f"{number}/{name}", data) for name, data in files.items()]
            await read(format, urls, folder / str(number))
            filled.append((folder / str(number), urls, format))
        yield case
