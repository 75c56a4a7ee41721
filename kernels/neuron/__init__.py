"""AWS Trainium, through native torch-neuronx and the NKI library's kernels."""

DEVICE = "neuron"  # torch knows the name once torch_neuronx is imported
