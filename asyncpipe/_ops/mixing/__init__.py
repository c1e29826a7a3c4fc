"""Sources that take each element from one of several datasets. They share one stage."""
