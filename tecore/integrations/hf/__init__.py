"""What `tecore.torch.accelerate` puts into a Hugging Face model."""
