"""Files on any storage: finding them from patterns, and reading their bytes.

- `storage`: the entry point, which expands patterns and opens files.
- `paths`: URLs, redaction of credentials, and matching wildcards against folders.
- `byte_reader`: the buffered reader under every file format, local files, and cancellation.
- `compression`: detecting and undoing compression.
- `session`: what all of these need from the engine.
- `remote`: HTTP, S3 and the other fsspec filesystems.

Calls that reach storage block, so stages make them on worker threads.
"""
