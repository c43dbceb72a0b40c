"""The experiments and figures of Ding, Huan and Ribeiro (2024)."""
