"""Many runs: axes, then chunks, then devices, then a Dataset."""
