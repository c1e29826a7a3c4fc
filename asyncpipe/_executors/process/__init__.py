"""Worker processes. Import `pool` only when it is needed, so that importing asyncpipe stays quick."""


def stop_idle_workers() -> None:
    """End the workers that wait for another pass, and free their shared memory. Returns once they are gone."""
    from asyncpipe._executors.process import idle_workers

    idle_workers.stop_idle()
