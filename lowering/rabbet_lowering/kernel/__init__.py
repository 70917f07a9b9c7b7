"""What all targets' schedules share: a kernel's structure, and the means to read its tensors."""
