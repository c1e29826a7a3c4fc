"""A reply with each element pickled apart, so that one which cannot be sent fails alone."""

from dataclasses import replace
from typing import Any

from asyncpipe._engine.failures import Failure, as_run
from asyncpipe._executors.process.results import result_of
from asyncpipe._executors.process.worker import outcomes
from asyncpipe._executors.process.worker.packing import Packer
from asyncpipe._ops.interleave.workers.messages import Reply


def pack(reply: Reply, peer: bytes) -> Reply:
    packer = Packer(peer=peer, trust_hooks=True)

    def packed(element: Any) -> tuple[Any, ...]:
        if type(element) is not Failure:
            return (outcomes.returned(packer, element),)
        assert element.error is not None
        error, argument = outcomes.raised(packer, element.error), outcomes.returned(packer, element.argument)
        return error, argument, element.traits

    error = None if reply.error is None else outcomes.raised(packer, reply.error)
    return replace(reply, elements=list(map(packed, reply.elements)), error=error)


def unpack(reply: Reply, stage: str) -> Reply:
    def unpacked(entry: tuple[Any, ...]) -> Any:
        element = result_of(stage, entry[0])
        if len(entry) > 1:
            argument = result_of(stage, entry[1])
            element.argument = None if type(argument) is Failure else argument
            element.traits = entry[2]
        return element

    error = None if reply.error is None else result_of(stage, reply.error).error
    return replace(reply, elements=as_run(list(map(unpacked, reply.elements))), error=error)
