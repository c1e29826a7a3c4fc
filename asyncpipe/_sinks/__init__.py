"""Writing: a *job* reads a pass and hands it to a *sink*, which commits the elements together with the pass's state.

- `job`: the loop that reads, writes and commits, and what it asks of a sink. Read it first.
- `user_sink`: the sink for the user's own target.
- `file_sink`: the sink of `write_jsonl` and its kin, which keeps all that follows off the loop.
- `output`: what a job does with its files, and in which order. Its docstring has the protocol.
- `part`: encoding elements until a file is full.
- `folders` and `inputs`: whether the files that it has written, and those that it reads, are as its record says.
- `record`: what a job stores of itself. docs/formats.md describes it.
- `journal`: what has been committed of a file that is not yet whole.
- `drafts`: such a file, and the thread that writes it.
- `places` and `lease`: a folder, local or remote, and keeping a second writer out of a remote one.
- `formats`: elements to bytes.
"""
