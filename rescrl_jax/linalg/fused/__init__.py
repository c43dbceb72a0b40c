"""One GPU kernel that builds and solves I − γPπ for a whole batch. See `dispatch.py`."""
