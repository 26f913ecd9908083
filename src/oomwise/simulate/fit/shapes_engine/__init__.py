"""The engine for any build of torch: operators run on shapes, and CUDA's choices are imitated."""
