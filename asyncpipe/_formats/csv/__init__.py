"""CSV as people save it: with any usual delimiter, a title above the table, spare delimiters or decimal commas.

A file is read in two steps. First its *layout* is worked out from a *sample* of its first lines. Then the rows are
parsed under that layout. Where the sample can be read in two ways, the result is an error that names the argument that
settles it, because a wrong guess would give wrong data without any sign.

- `format.py`: the format, which runs the two steps.
- `sample.py`: splitting lines into cells, and the features of a sampled row.
- `layout.py`: choosing the delimiter, and telling a title from the table.
- `rows.py`: parsing the rows, and making dicts of them.
- `converters.py`: converting cells to numbers and other types.
"""
