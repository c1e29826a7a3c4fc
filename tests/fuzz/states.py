"""The frozen states, damaged, or changed and then given a good checksum."""

import contextlib
import json
import shutil

import asyncpipe as ap
from asyncpipe._checkpoint import envelope as state
from tests.formats.cases import HERE, STATES, recorded, site_in
from tests.fuzz.mutations import drain, split, spoil_bytes, spoil_value

# A state that is well-formed but was never saved may lead to a missing file.
ALLOWED = (ap.PipelineError, FileNotFoundError)


def forged(saved, dice):
    contents = state.unseal(saved)
    if dice.random() < 0.15:
        contents, must_be_right = spoil_value(contents, dice)
    elif isinstance(contents, dict):  # It is merged.
        rank = dice.randrange(len(contents["ranks"]))
        contents["ranks"][rank], must_be_right = forged(contents["ranks"][rank], dice)
    else:
        contents[5], must_be_right = spoil_value(contents[5], dice)
    return state.seal(contents), must_be_right


@contextlib.asynccontextmanager
async def cases(folder):
    paths = sorted(HERE.glob("states-v*/*.state"))

    async def case(dice):
        path = dice.choice(paths)
        sample, saved = STATES[path.stem], path.read_bytes()
        if dice.random() < 0.1:
            spoilt, must_be_right = spoil_bytes(saved, dice), True
        else:
            spoilt, must_be_right = forged(saved, dice)
        shutil.rmtree(site.cache, ignore_errors=True)
        try:
            good, refused = split(await drain(sample.build(site), ALLOWED, state=spoilt))
            if must_be_right and not refused:
                assert recorded(sample, good) == json.loads(path.with_suffix(".json").read_bytes()), "wrong data"
        except Exception as error:
            error.add_note(f"in {path.stem}")
            raise
        return "refused" if refused else "read"

    async with site_in(folder) as site:
        yield case
