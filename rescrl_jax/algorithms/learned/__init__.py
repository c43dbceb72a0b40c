"""Methods that train with optax."""
