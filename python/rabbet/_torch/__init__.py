"""The backend of `torch.compile`. Only PyTorch imports it, through its entry point."""
