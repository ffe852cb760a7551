"""The device, the arithmetic, CUDA graphs and the processes that share a job."""
