"""GGUF, llama.cpp's file format: finding the files, their headers, and their tensors' values.

The front imports every module here but `blocks` and `tensors`, so only those two use NumPy.
"""
