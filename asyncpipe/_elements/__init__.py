"""What asyncpipe knows about the inside of an element: its fields, its rows and its size."""
