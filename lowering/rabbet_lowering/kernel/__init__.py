"""What the schedules of every target share: a kernel's structure, and "this tensor at these indices"."""
