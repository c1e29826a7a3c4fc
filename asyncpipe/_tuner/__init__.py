"""The live tuner. Only `tuner` and `keeper` touch a clock, a loop or a file; the rest decides from what they read."""
