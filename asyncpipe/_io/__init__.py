"""Files: listing them, reading their bytes from anywhere, and cutting the bytes into records."""
