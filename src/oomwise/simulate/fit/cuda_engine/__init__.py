"""The engine for a CUDA build of torch: its own CUDA code runs on the null card, and does the allocating."""
