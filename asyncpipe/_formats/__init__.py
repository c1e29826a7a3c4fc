"""One file format per module. Each turns a stream of bytes into blocks of records, and blocks while it does."""
