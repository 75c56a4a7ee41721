"""Our own x86 kernels, recorded once per bucket and replayed natively."""
