"""CSV as people save it: with any usual delimiter, a title above the table, spare delimiters or decimal commas.

A file is read in two steps. First its *layout* is worked out from a *sample* of its first lines. Then the rows are
parsed under that layout. Where the sample can be read in two ways, the result is an error that names the argument that
settles it, because a wrong guess would give wrong data without any sign.

- `format.py`: the format, which runs the two steps.
- `sample.py`: splitting lines into cells, and the features of a sampled row.
- `layout.py`: choosing the delimiter, and telling a title from the table.
- `rows.py`: finding the rows, and choosing the path that parses a block of them.
- `records.py`: making dicts or columns of the rows.
- `arrow.py`: parsing typed rows with pyarrow, where that surely gives the same.
- `converters.py`: converting cells to numbers and other types.
"""
