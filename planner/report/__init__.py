"""What a plan tells its user."""
