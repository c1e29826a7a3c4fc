"""What asyncpipe knows about the inside of an element: its fields, its size, and how to batch it with others."""
