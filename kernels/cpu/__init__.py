"""The native x86 back end: C++ kernels, recorded once for each bucket and then replayed."""
