"""The names of the places where memory can run out. Accelerators go by torch's names, such as `cuda:0`."""

HOST = "cpu"
SHARED_MEMORY = "shm"
SIMULATED = "simulated"
