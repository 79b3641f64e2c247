"""Layers that keep a state: the causal convolution, the gated delta rule and Mamba-2's scan."""
