"""What a process needs of its machine: CUDA, memory, threads, signals, and running as an actor."""
