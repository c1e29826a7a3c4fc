"""Runs cases and logs a line for each. A target is a module whose `cases(folder)` yields an async function of dice.

That function gives "refused" or "read", and whatever it raises is a fault.
"""

import asyncio
import importlib
import json
import random
import sys
import traceback
import warnings
from pathlib import Path


async def main(target, seeds, folder):
    async with importlib.import_module(f"tests.fuzz.{target}").cases(folder) as case:
        with (folder / "log").open("a", buffering=1) as log:
            print(json.dumps("ready"), file=log)
            for seed in seeds:
                try:
                    result = await case(random.Random(seed)), ""
                except Exception as error:
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    notes = "; ".join(getattr(error, "__notes__", ()))
                    result = "fault", f"{Path(place.filename).name}:{place.lineno}: {error!r:.300} ({notes})"
                print(json.dumps(result), file=log)


if __name__ == "__main__":
    if sys.platform == "linux":  # for a case that is quicker than the supervisor
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    warnings.simplefilter("ignore")
    asyncio.run(main(sys.argv[1], range(int(sys.argv[2]), int(sys.argv[3])), Path(sys.argv[4])))
