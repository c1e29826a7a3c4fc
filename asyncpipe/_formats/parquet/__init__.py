"""The Parquet format, which is read through pyarrow.

- `format`: the `Format`, and finding the files of a table that is stored as a folder.
- `files`: the file objects that pyarrow reads from. The remote one fetches only the chosen columns.
- `reader`: cuts the row groups into blocks, and finds the rows that fail.
- `values`: turns Arrow arrays into the columns of a block.
- `layout`: the parts and the sizes of nested Arrow arrays.
- `times`: the times that pyarrow alone gets wrong.

The last four import pyarrow, which is optional, so they are loaded only when a file is read.
"""

from asyncpipe._formats.parquet.format import Parquet

__all__ = ["Parquet"]
