"""The native CPU back end: C++ kernels, recorded once for each bucket and then replayed."""
