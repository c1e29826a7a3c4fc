"""Indexes, which give a user's files random access. All of this blocks, so it runs on pool threads.

Terms:

- An *entry* describes one version of one file, as one format reads it. Its *pages* say where each record lies.
- A *pack* is a stored file with the entries and pages of some files. An index is a folder of packs.
- A *span* is a stretch of one file's records. In a *seekable* span each record can be read singly. Any other is a
  compressed member or a row group, which must be read from its start.
- A record's *weight* is its length and a constant for the object that holds it. Buffers are measured in weight.
- A *load* is the reading of some records on a thread of its own.

Making an index:

- `layout`: entries, pages and packs as bytes.
- `folder`: the packs in one place, local or remote.
- `scan`: the entry of one file, from reading it.
- `builder`: the entries of all of a reader's files, found or made.

Reading through one:

- `catalog`: numbers the records of all the files, and says where each lies.
- `pinned`: one version of a file, with exact requests.
- `streams`: reading on in a span that is not seekable.
- `records`: the records at some positions.
- `loads`: many loads at once, and the runs of an order that needs no buffer.
"""
