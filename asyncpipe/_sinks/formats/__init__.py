"""Elements to bytes: the inverses of `asyncpipe._formats`. A value is refused unless it would read back as it was.

- `base`: what a job asks of a format, and compression in members.
- `lines`: text and JSON lines, and the lines of failures.
- `json_values`: any value in JSON's own types, also for `stream_response`.
- `archives`: tar and TFRecord.
- `parquet` and `arrow`: Parquet files, and Python's values as Arrow's arrays.
"""
