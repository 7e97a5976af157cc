"""Loading the native libraries, and choosing between their kernels and stock ops."""
