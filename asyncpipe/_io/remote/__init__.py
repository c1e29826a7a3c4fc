"""Remote storage through fsspec. Imported only once a URL is met."""
