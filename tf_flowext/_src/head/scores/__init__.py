"""Every example against every class, reduced to a few numbers: natively, in stock ops or in CUDA."""
