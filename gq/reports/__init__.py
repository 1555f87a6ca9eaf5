"""What a model holds, where it loses accuracy, and how fast it runs."""
