"""Dense kernels built from products and loops, which batch and lower for every platform."""
