"""Where kernels run: on a GPU, or in Triton's interpreter."""
