"""The numerical kernels, and the only code that knows how a batch lies in memory."""
