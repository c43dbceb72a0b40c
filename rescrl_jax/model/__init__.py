"""Problems, relaxation costs and policy evaluation."""
