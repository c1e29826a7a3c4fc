"""Remote storage, through fsspec. No library is imported until a URL is read.

- `streaming`: the store for HTTP and S3, which reads a file with one long request.
- `transfer`: one such request, which is resumed if it breaks.
- `client`: the interface that they need of a protocol, and the sharing of clients between passes.
- `http` and `s3`: the two clients.
- `generic`: the store for every other fsspec filesystem.
- `retry`: which failures are retried and how soon, for both stores.
- `ranges`: reading chosen parts of a file from either store, with few requests.
- `cached`: a file of either store that is read through its copy in the `download_dir`.
- `downloads`: that folder, with its budget and the format of its copies.
"""
