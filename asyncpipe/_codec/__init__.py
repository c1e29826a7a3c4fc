"""Values as bytes, for states, file caches and the service. docs/formats.md describes the bytes.

`codec` turns a value into one msgpack document, with `scalars`, `arrays` and `records` for the types that msgpack
lacks. `frames` adds checksums and sizes for a file or a socket. `wire` has the service's messages, one in each frame.

Every decoder takes its input as untrusted. Unless pickles are allowed, it imports no module that the data names, runs
none of the user's code, and checks each size before it allocates.
"""
