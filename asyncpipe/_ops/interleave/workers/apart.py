"""A reply with each element pickled apart, so that one which cannot be sent fails alone."""

from dataclasses import replace
from typing import Any

from asyncpipe._engine.failures import Failure, as_run
from asyncpipe._executors.process.results import decode_outcome
from asyncpipe._executors.process.worker import outcomes
from asyncpipe._executors.process.worker.pickling import WorkerPickler
from asyncpipe._ops.interleave.workers.messages import Reply


def pack(reply: Reply, peer: bytes) -> Reply:
    packer = WorkerPickler(peer=peer, trust_hooks=True)

    def packed(element: Any) -> tuple[Any, ...]:
        if type(element) is not Failure:
            return (outcomes.encode_result(packer, element),)
        assert element.error is not None
        error, argument = outcomes.encode_error(packer, element.error), outcomes.encode_result(packer, element.argument)
        return error, argument, element.details

    error = None if reply.error is None else outcomes.encode_error(packer, reply.error)
    return replace(reply, elements=list(map(packed, reply.elements)), error=error)


def unpack(reply: Reply, stage: str) -> Reply:
    def unpacked(entry: tuple[Any, ...]) -> Any:
        element = decode_outcome(stage, entry[0])
        if len(entry) > 1:
            argument = decode_outcome(stage, entry[1])
            element.argument = None if type(argument) is Failure else argument
            element.details = entry[2]
        return element

    error = None if reply.error is None else decode_outcome(stage, reply.error).error
    return replace(reply, elements=as_run(list(map(unpacked, reply.elements))), error=error)
