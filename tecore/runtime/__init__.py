"""Arrays, threads, the cache, loading and oneDNN. Nothing here imports TVM."""
