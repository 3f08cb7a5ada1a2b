"""What changes a user's model."""
