"""The files that a job's pipeline reads.

A restore checks them, but a finished job restores nothing. So a job keeps a summary of its own, by which it notices
that it is asked to stand for other input.
"""

from asyncpipe._engine.node import Node
from asyncpipe._formats.base import listing_or_error
from asyncpipe._io.paths import File, is_url
from asyncpipe._io.storage import Storage, expand


def input_files(root: Node, storage: Storage) -> list[File] | None:
    """They have absolute paths. It blocks, and gives None if any is missing or cannot be listed."""
    files: list[File] = []
    for node in root.walk():
        for patterns, options, format in node.file_sets():
            own = Storage(storage.session, options, storage.cancel_token)
            if format is None:
                listings = [listing_or_error(expand, pattern, own) for pattern in patterns]
            else:
                listings = format.files(patterns, own)
            for listing in listings:
                if isinstance(listing, Exception) or any(
                    file.size is None and not is_url(file.path) for file in listing
                ):
                    return None
                files += (file._replace(path=storage.absolute(file.path)) for file in listing)
    return files
