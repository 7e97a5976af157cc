"""`make gpu-report`: checks the CUDA kernels and times the head on one GPU, into one file.

Nothing here imports TensorFlow, PyTorch or JAX until a part that needs one runs, in a process of
its own. Without a GPU the same parts run on the CPU, at small sizes and with emulated kernels.
"""
