"""Process-level infrastructure: JIT compilation, threads, caches, worker processes and atomic file writes."""
