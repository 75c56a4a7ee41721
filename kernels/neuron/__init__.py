"""AWS Trainium, through native torch-neuronx and the NKI library's kernels."""

DEVICE = "neuron"  # the torch device type, which importing torch_neuronx registers
