"""What one episode may total, and not only the mean."""
