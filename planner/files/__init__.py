"""Files that hold no code, and that a failed save leaves whole."""
