"""What a worker does under `stoker doctor`."""
