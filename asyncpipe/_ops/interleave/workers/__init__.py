"""Inner datasets that run on an executor. Each stays open in one worker, and is asked for run after run."""
