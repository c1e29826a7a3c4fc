"""CSV as people save it: with any usual delimiter, a title, spare delimiters or decimal commas."""
