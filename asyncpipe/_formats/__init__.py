"""File formats: the code that turns the bytes of files into records. It blocks, so it runs on pool threads.

Terms:

- A *record* is one element of the dataset: a line, a row, a sample. A record that cannot be read is a `Failure`.
- A *cursor* is a short tuple of plain values from which a format can go on reading, even in another process. Its first
  value is the byte offset to go on from, counted after decompression. Cursors are saved in states.
- A *block* is a pair: some consecutive records, and the cursor after the last of them. One trip to a thread fetches one
  block. A state holds the cursor before a block and the number of records to skip from there.

To add a format, write a frozen dataclass that derives from `base.Format` and has the reader's arguments as its fields:

1. Set `stored_name`, `stored_fields` and `cursor_schema`. Stored data depends on them, so they are fixed once released.
2. Implement `blocks(stream, cursor)`, following the rules in its docstring. `fixed.py` is the smallest example.
3. Add a `read_*` function to `asyncpipe/readers.py`.
4. For `index=`, derive from `IndexableFormat` instead, and implement `extents`.

`scan.py` does the rest for every format: it lists, opens and decompresses the files, and notices if they have changed
since a state was saved. The stage that takes its blocks on the event loop is in `asyncpipe/_sources/read_files.py`.
"""
