"""What every algorithm shares: its protocol, the loop, the certificate and the Solution."""
