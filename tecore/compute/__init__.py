"""What each op computes, in TE. Nothing here names a target, a thread or a memory layout."""
