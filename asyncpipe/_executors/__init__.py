"""Where the calls of a parallel map run: tasks, threads, processes or a foreign executor."""
